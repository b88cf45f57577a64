"""Statements of any depth or length, over the shop's fact."""

_SUM, _COUNT = "SELECT sum({}) FROM activity_log", "SELECT count(*) FROM activity_log {}"

# By name: a statement with a place, what opens and closes one more level around that place, and what is innermost.
NESTINGS = {
    "parentheses": (_SUM, "(", ")", "quantity"),
    "additions": (_SUM, "", "+1", "quantity"),
    "signs": (_SUM, "- ", "", "quantity"),
    "casts": (_SUM, "", "::int", "quantity"),
    "calls": (_SUM, "abs(", ")", "quantity"),
    "buckets": (_SUM, "floor(", " / 3.0)", "sqrt(fee)"),
    "roundings": (_SUM, "ceil(", " * 0.5)", "fee"),
    "extremes": (_SUM, "least(", ", 7)", "quantity"),
    "CASE": (_SUM, "CASE WHEN fee > 1 THEN 0 ELSE ", " END", "quantity"),
    "NULLIF": (_SUM, "nullif(", ", 1)", "quantity"),
    "NOT": (_COUNT.format("WHERE {}"), "NOT ", "", "fee > 1"),
    "OR": (_COUNT.format("WHERE {}"), "", " OR fee = 2", "fee > 1"),
    "AND within OR": (_COUNT.format("WHERE {}"), "fee = 1 OR (quantity = 2 AND (", "))", "fee > 1"),
    "BETWEEN": (_COUNT.format("WHERE {}"), "(", ") BETWEEN false AND true", "fee > 1"),
    "IN list": (_COUNT.format("WHERE quantity IN ({})"), "", ",1", "1"),
    "subselects": ("SELECT count(*) FROM {}", "(SELECT * FROM ", ") t", "activity_log"),
    "doubling subselects": ("SELECT sum(fee) FROM {}", "(SELECT fee + fee AS fee FROM ", ") t", "activity_log"),
    "scalar subqueries": ("{}", "SELECT (", ")", _COUNT.format("")),
    "CTEs": ("{}", "WITH w AS (", ") TABLE w", _COUNT.format("")),
    "unions": ("{}", "", " UNION ALL SELECT 1", _COUNT.format("")),
    "comments": (_COUNT, "/* ", " */", " "),
    "adjacent comments": (_COUNT, "/**/", "", ""),
    "adjacent signs": (_SUM, "+-", "", "quantity"),
}
DOUBLING = ("BETWEEN", "doubling subselects")  # Each level doubles PostgreSQL's own work, and its memory.


def nested(name, depth):
    statement, opening, closing, innermost = NESTINGS[name]
    return statement.format(opening * depth + innermost + closing * depth)

"""The statements of `tests/shop/cases`, mutated token by token.

Most changes put like in the place of like, so that PostgreSQL accepts the result and the planner gets to see it.
"""

from collections import defaultdict
from dataclasses import replace
from functools import cache

import postgast
from postgast import pg_query_pb2 as pg

from tests.fuzz.mutations import mutated_list
from tests.shop.case_files import read_cases

_ALIKE = [
    "= <> < <= > >=",
    "+ - * / % ||",
    "and or",
    "like ilike",
    "left right full inner",
    "asc desc",
    "union intersect except",
    "rollup cube",
    "rows range groups",
    "any all",
    "true false null",
    "count sum avg min max stddev var_pop bool_and array_agg",
    "coalesce nullif greatest least",
    "year quarter month week dow hour epoch",
    "'year' 'quarter' 'month' 'week' 'day' 'hour' 'second' 'millennium' 'microseconds' 'fortnight'",
    "int integer smallint bigint numeric real float8 text date timestamp timestamptz interval",
    "activity_id user_id product_id campaign_id chain_id store_no quantity amount fee dwell_s",
    "occurred_at local_time day signup_date",
    "action note product_name city_name user_name category_name sku tier",
]
_NUMBERS = "0 1 2 -1 0.0 .5 1e-400 1e38 1e400 32768 2147483647 9223372036854775807 99999999999999999999 NULL"
_STRINGS = [
    *("''", "'%'", r"'\'", "'é'", r"E'\n'", "$$'$$", r"U&'\00e9'", "'NaN'", "'infinity'", "'-infinity'", "'now'"),
    *("'0001-01-01 BC'", "'294276-12-31'", "'0 days'", "'-1 day'", "'178000000 years'", "'Asia/Kathmandu'", "'+25'"),
]
_BEFORE = ["NOT", "DISTINCT", "-", "LATERAL", "NATURAL", "LEFT", "FULL", "ONLY"]
_AROUND = [
    *("(SELECT {})", "({})::text", "({})::numeric", "({})::date", "({})::float8", "({}) IS NULL", "ROW({})"),
    *("ARRAY[{}]", "coalesce({0}, {0})", "nullif({0}, {0})", "CASE WHEN {0} IS NULL THEN {0} END", "max({})"),
    *("min({}) OVER ()", '({} COLLATE "C")', "({} AT TIME ZONE 'UTC')", "({0} * {0})", "({0} - {0})", "({} / 0)"),
]
_QUERIES = [
    *("SELECT * FROM ({}) q", "SELECT count(*) FROM ({}) q", "SELECT DISTINCT * FROM ({}) q ORDER BY 1 LIMIT 2"),
    *(
        "({0}) UNION ALL ({0})",
        "({0}) EXCEPT ({0})",
        "WITH q AS ({}) SELECT count(*) FROM q, q r",
        "SELECT EXISTS ({})",
    ),
    *("SELECT q FROM ({}) q", "SELECT count(*) FROM activity_log WHERE user_id IN (SELECT 1 FROM ({}) q)"),
]


def mutated_case(random):
    corpus = _corpus()
    case, tokens = random.choice(corpus.cases)
    for _ in range(random.choice((1, 1, 2, 3))):
        tokens = corpus.mutated(random, tokens)
    return replace(case, sql=" ".join(tokens))


class _Corpus:
    def __init__(self):
        self.cases, self._words, self._groups = [], [], []
        self._names, self._alike = set(), {}
        by_kind = defaultdict(list, {pg.ICONST: _NUMBERS.split() * 50, pg.SCONST: _STRINGS * 30})
        for case in read_cases():
            source, tokens = case.sql.encode(), []
            for token in postgast.scan(case.sql).tokens:
                if token.token not in (pg.SQL_COMMENT, pg.C_COMMENT, pg.ASCII_59):
                    tokens.append(text := source[token.start : token.end].decode())
                    if (kind := pg.ICONST if token.token == pg.FCONST else token.token) in by_kind:
                        by_kind[kind].append(text)
                        self._alike[text.lower()] = by_kind[kind]
                    elif kind == pg.IDENT:
                        self._names.add(text)
            self.cases.append((case, tokens))
            self._words += tokens
            self._groups += (tokens[span] for span in _groups(tokens))
        self._alike |= {word: words for words in map(str.split, _ALIKE) for word in words}

    def mutated(self, random, tokens):
        tokens, groups = list(tokens), _groups(tokens)
        known = [at for at, token in enumerate(tokens) if token.lower() in self._alike]
        operands = [_operand(tokens, at) for at, token in enumerate(tokens) if token in self._names]
        operands = [span for span in operands if span]
        match random.randrange(12):
            case 0 | 1 | 2 | 3 if known:
                at = random.choice(known)
                tokens[at] = random.choice(self._alike[tokens[at].lower()])
            case 4 | 5 if operands:
                span = random.choice(operands)
                tokens[span] = [random.choice(_AROUND).format(" ".join(tokens[span]))]
            case 6 if operands:
                tokens[random.choice(operands)] = tokens[random.choice(operands)]
            case 7 if groups:
                own = tokens[random.choice(groups)]
                tokens[random.choice(groups)] = random.choice((own, random.choice(self._groups)))
            case 8:
                before, after = random.choice(_QUERIES).format("\0").split("\0", 1)
                tokens = [before, *tokens, after.replace("\0", " ".join(tokens))]
            case 9:
                tokens.insert(random.randint(0, len(tokens)), random.choice(_BEFORE))
            case 10:
                start = random.randint(0, len(tokens))
                del tokens[start : random.choice((start + 2, start + 4, len(tokens)))]
            case _:
                tokens = mutated_list(random, tokens, self._words)
        return tokens


_corpus = cache(_Corpus)


def _groups(tokens):
    """Each pair of parentheses, with what is in it."""
    spans, opened = [], []
    for at, token in enumerate(tokens):
        if token == "(":
            opened.append(at)
        elif token == ")" and opened:
            spans.append(slice(opened.pop(), at + 1))
    return spans


def _operand(tokens, at):
    """The name that ends here, with its qualifiers, if it could be a column's."""
    start = at
    while start >= 2 and tokens[start - 1] == ".":
        start -= 2
    is_other = tokens[at + 1 : at + 2] in (["."], ["("]) or tokens[start - 1].lower() in ("as", "from", "join", "::")
    return None if is_other else slice(start, at + 1)

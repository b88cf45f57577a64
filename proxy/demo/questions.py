"""What the demo asks. Each question joins a different subset of the tables; one cache answers all.

Every ORDER BY is total, so that answers can be compared row by row.
"""

from dataclasses import dataclass

CREATE_CACHE = "CREATE CACHE sales_wide FOR TABLE sales"


@dataclass(frozen=True)
class Question:
    title: str
    sql: str

    @property
    def joins(self) -> int:
        return self.sql.count("JOIN ")


QUESTIONS = (
    Question(
        "Revenue by month",
        """
        SELECT to_char(day, 'YYYY-MM') AS month, sum(amount) AS revenue
        FROM sales
        GROUP BY 1 ORDER BY 1
        """,
    ),
    Question(
        "Top stores of 2025",
        """
        SELECT store, sum(amount) AS revenue
        FROM sales JOIN stores USING (store_id)
        WHERE day >= date '2025-01-01'
        GROUP BY store ORDER BY revenue DESC, store LIMIT 10
        """,
    ),
    Question(
        "Sales by category",
        """
        SELECT department, category, round(avg(amount), 2) AS average, sum(quantity) AS units
        FROM sales JOIN products USING (product_id) JOIN categories USING (category_id)
        GROUP BY department, category ORDER BY department, category
        """,
    ),
    Question(
        "Who uses offers",
        """
        SELECT segment, promotion, count(*) AS sales, sum(amount) AS revenue
        FROM sales JOIN customers USING (customer_id) LEFT JOIN promotions USING (promotion_id)
        GROUP BY segment, promotion ORDER BY segment, promotion
        """,
    ),
    Question(
        "Gadgets sold abroad",
        """
        SELECT home.country AS customer_country, away.country AS store_country, sum(amount) AS revenue
        FROM sales
        JOIN customers ON customers.customer_id = sales.customer_id
        JOIN cities AS home ON home.city_id = customers.city_id
        JOIN stores ON stores.store_id = sales.store_id
        JOIN cities AS away ON away.city_id = stores.city_id
        JOIN products ON products.product_id = sales.product_id
        JOIN categories ON categories.category_id = products.category_id
        WHERE department = 'Electronics' AND home.country <> away.country
        GROUP BY 1, 2 ORDER BY 1, 2
        """,
    ),
)

_BY_BRAND = "SELECT brand, sum(amount) FROM sales JOIN products USING (product_id) GROUP BY 1"

TO_PASTE = (
    r"\timing on",
    "SHOW CACHES;",
    f"{_BY_BRAND};",
    "SHOW pgwide.last_route;",
    f"EXPLAIN CACHE {_BY_BRAND};",
    "SET pgwide.mode = off;  -- then ask again, to time PostgreSQL alone",
)

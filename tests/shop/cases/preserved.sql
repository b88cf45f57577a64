-- case: whole_join
-- expect: cache
-- unread: activity_log product item user city
-- ordered: yes
SELECT city_name, supplier_name, count(*), sum(amount)
FROM activity_log a JOIN product p ON a.product_id = p.product_id JOIN item i ON p.product_id = i.item_id
JOIN "user" u ON a.user_id = u.user_id JOIN city c ON u.city_id = c.city_id
GROUP BY 1, 2 ORDER BY 1, 2;

-- case: fact_alone
-- expect: cache
-- unread: activity_log product item user city
-- ordered: yes
SELECT action, count(*), count(amount), avg(amount), sum(quantity), min(day), max(occurred_at) FROM activity_log GROUP BY action ORDER BY action;

-- case: one_dimension
-- expect: cache
-- unread: activity_log product item user city
-- ordered: yes
SELECT user_name, count(1) FROM activity_log, "user" WHERE activity_log.user_id = "user".user_id GROUP BY user_name ORDER BY user_name;

-- case: two_dimensions_of_one_fact
-- expect: cache
-- unread: activity_log product item user city
-- ordered: yes
SELECT product_name, user_name, sum(quantity) FROM activity_log JOIN product USING (product_id) JOIN "user" USING (user_id)
WHERE day = DATE '2024-02-29' GROUP BY 1, 2 ORDER BY 1, 2;

-- case: chain_of_dimensions
-- expect: cache
-- unread: activity_log product item user city
-- ordered: yes
SELECT c.city_name, round(avg(a.amount), 2) AS mean FROM activity_log a JOIN "user" u USING (user_id) JOIN city c USING (city_id)
GROUP BY 1 HAVING count(*) > 200 ORDER BY 1;

-- case: commuted_order
-- expect: cache
-- unread: activity_log product item user city
-- ordered: yes
SELECT c.city_name, count(*) FROM city c JOIN "user" u ON c.city_id = u.city_id JOIN activity_log a ON u.user_id = a.user_id GROUP BY 1 ORDER BY 1;

-- case: nested_joins
-- expect: cache
-- unread: activity_log product item user city
-- ordered: yes
SELECT c.city_name, sum(a.quantity) FROM activity_log a JOIN ("user" u JOIN city c ON u.city_id = c.city_id) ON a.user_id = u.user_id GROUP BY 1 ORDER BY 1;

-- case: left_equals_inner
-- expect: cache
-- unread: activity_log product item user city
-- ordered: yes
SELECT p.product_name, c.city_name IS NULL AS homeless, count(*)
FROM activity_log a LEFT JOIN product p USING (product_id) LEFT JOIN "user" u USING (user_id) LEFT JOIN city c USING (city_id)
GROUP BY 1, 2 ORDER BY 1, 2;

-- case: right_is_reversed_left
-- expect: cache
-- unread: activity_log product item user city
-- ordered: yes
SELECT p.product_name, sum(a.amount) FROM product p RIGHT JOIN activity_log a ON p.product_id = a.product_id GROUP BY 1 ORDER BY 1;

-- case: full_join_made_left_by_its_filter
-- expect: cache
-- unread: activity_log product item user city
-- ordered: yes
SELECT p.product_name, count(*) FROM activity_log a FULL JOIN product p ON p.product_id = a.product_id WHERE a.quantity > 5 GROUP BY 1 ORDER BY 1;

-- case: transitive_skips_the_middle_table
-- expect: cache
-- unread: activity_log product item user city
-- ordered: yes
SELECT i.supplier_name, count(*), sum(a.amount) FROM activity_log a JOIN item i ON i.item_id = a.product_id GROUP BY 1 ORDER BY 1;

-- case: key_read_from_its_equal
-- expect: cache
-- unread: activity_log product item user city
-- ordered: yes
SELECT p.product_id, count(*) FROM activity_log a JOIN product p ON p.product_id = a.product_id WHERE p.product_id <= 20 GROUP BY 1 ORDER BY 1;

-- case: remaining_table_joined_back
-- expect: cache
-- unread: activity_log product item user city
-- ordered: yes
SELECT k.category_name, count(*), sum(a.amount) FROM activity_log a JOIN product p USING (product_id) JOIN category k USING (category_id) GROUP BY 1 ORDER BY 1;

-- case: remaining_table_repeats_rows
-- expect: cache
-- unread: activity_log product item user city
-- ordered: yes
SELECT t.year, count(*), sum(a.quantity), sum(t.target), avg(t.target)
FROM activity_log a JOIN product p USING (product_id) JOIN sales_target t USING (category_id) GROUP BY 1 ORDER BY 1;

-- case: detail_rows
-- expect: cache
-- unread: activity_log product item user city
-- ordered: yes
SELECT a.activity_id, a.occurred_at, a.amount, a.fee, a.dwell_s, a.note, u.user_name, p.product_name
FROM activity_log a JOIN "user" u USING (user_id) JOIN product p USING (product_id)
WHERE a.quantity = 7 AND a.day BETWEEN '2025-03-01' AND '2025-03-31' ORDER BY a.activity_id;

-- case: bound_parameters
-- expect: cache
-- unread: activity_log product item user city
-- ordered: yes
-- params: ["purchase", "2024-06-01", "5"]
SELECT p.product_name, sum(a.amount) AS total FROM activity_log a JOIN product p USING (product_id)
WHERE a.action = $1 AND a.day >= $2 GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT $3;

-- case: no_rows_match
-- expect: cache
-- unread: activity_log product item user city
SELECT count(*), sum(amount), avg(quantity) FROM activity_log JOIN "user" USING (user_id) WHERE user_name = 'nobody';

-- case: dimensions_alone_are_not_preserved
-- expect: same
-- ordered: yes
SELECT city_name, count(*) FROM "user" JOIN city USING (city_id) GROUP BY 1 ORDER BY 1;

-- case: full_join_keeps_unsold_products
-- expect: same
SELECT count(*), count(a.activity_id) FROM activity_log a FULL JOIN product p ON p.product_id = a.product_id;

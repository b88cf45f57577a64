-- case: metabase_trend_last_two_quarters
-- expect: cache
-- ordered: yes
-- set: TimeZone=Europe/London
/* Metabase:: userID: 22 queryType: MBQL queryHash: 9be03f51c2 */
SELECT DATE_TRUNC('quarter', "public"."activity_log"."occurred_at") AS "occurred_at", AVG("public"."activity_log"."amount") AS "avg", STDDEV_POP("public"."activity_log"."amount") AS "stddev"
FROM "public"."activity_log"
WHERE ("public"."activity_log"."action" = 'purchase') AND ("public"."activity_log"."occurred_at" >= DATE_TRUNC('year', (NOW() + INTERVAL '-30 year'))) AND ("public"."activity_log"."occurred_at" < DATE_TRUNC('year', (NOW() + INTERVAL '1 year')))
GROUP BY DATE_TRUNC('quarter', "public"."activity_log"."occurred_at") ORDER BY DATE_TRUNC('quarter', "public"."activity_log"."occurred_at") DESC LIMIT 2;

-- case: metabase_binned_amount
-- expect: cache
-- ordered: yes
SELECT FLOOR(("public"."purchases"."amount" / 250.0)) * 250.0 AS "amount", COUNT(*) AS "count" FROM "public"."purchases"
GROUP BY FLOOR(("public"."purchases"."amount" / 250.0)) * 250.0 ORDER BY FLOOR(("public"."purchases"."amount" / 250.0)) * 250.0 ASC;

-- case: metabase_joined_subselect_enum_filter
-- expect: cache
-- ordered: yes
SELECT "User"."is_business" AS "User__is_business", CAST(DATE_TRUNC('year', "User"."signup_date") AS date) AS "User__signup_date", SUM("public"."activity_log"."quantity") AS "sum"
FROM "public"."activity_log" LEFT JOIN (SELECT "public"."user"."user_id" AS "user_id", "public"."user"."user_name" AS "user_name", "public"."user"."city_id" AS "city_id", "public"."user"."referrer_id" AS "referrer_id", "public"."user"."tier" AS "tier", "public"."user"."is_business" AS "is_business", "public"."user"."signup_date" AS "signup_date", "public"."user"."email" AS "email", "public"."user"."external_id" AS "external_id", "public"."user"."profile" AS "profile" FROM "public"."user") AS "User" ON "public"."activity_log"."user_id" = "User"."user_id"
WHERE ("User"."tier" = CAST('gold' AS "tier")) OR ("User"."tier" = CAST('platinum' AS "tier"))
GROUP BY "User"."is_business", CAST(DATE_TRUNC('year', "User"."signup_date") AS date) ORDER BY "User"."is_business" ASC, CAST(DATE_TRUNC('year', "User"."signup_date") AS date) ASC;

-- case: metabase_average_of_daily_counts
-- expect: cache
-- ordered: yes
-- set: TimeZone=America/Sao_Paulo
SELECT CAST(DATE_TRUNC('month', "source"."occurred_at") AS date) AS "occurred_at", AVG("source"."count") AS "avg", MAX("source"."count") AS "max"
FROM (SELECT CAST("public"."activity_log"."occurred_at" AS date) AS "occurred_at", COUNT(*) AS "count" FROM "public"."activity_log" WHERE "public"."activity_log"."action" = 'cart' GROUP BY CAST("public"."activity_log"."occurred_at" AS date) ORDER BY CAST("public"."activity_log"."occurred_at" AS date) ASC) AS "source"
GROUP BY CAST(DATE_TRUNC('month', "source"."occurred_at") AS date) ORDER BY CAST(DATE_TRUNC('month', "source"."occurred_at") AS date) ASC;

-- case: metabase_contains_filter_bound
-- expect: cache
-- ordered: yes
-- params: ["%gadget%", "%2"]
SELECT "product__via__product_id"."sku" AS "product__via__product_id__sku", SUM(CASE WHEN "public"."activity_log"."action" = 'refund' THEN "public"."activity_log"."amount" ELSE 0.0 END) AS "Refunded"
FROM "public"."activity_log" LEFT JOIN "public"."product" AS "product__via__product_id" ON "public"."activity_log"."product_id" = "product__via__product_id"."product_id"
WHERE (LOWER("product__via__product_id"."product_name") LIKE $1) AND (NOT (LOWER("product__via__product_id"."product_name") LIKE $2) OR ("product__via__product_id"."product_name" IS NULL))
GROUP BY "product__via__product_id"."sku" ORDER BY "Refunded" ASC, "product__via__product_id"."sku" ASC LIMIT 15;

-- case: metabase_exclude_weekends_by_week_of_year
-- expect: cache
-- ordered: yes
-- set: TimeZone=Pacific/Auckland
SELECT CAST(extract(week from "public"."activity_log"."occurred_at") AS integer) AS "occurred_at", SUM("public"."activity_log"."fee") AS "sum" FROM "public"."activity_log"
WHERE ((CAST(extract(dow from "public"."activity_log"."occurred_at") AS integer) + 1) <> 1) AND ((CAST(extract(dow from "public"."activity_log"."occurred_at") AS integer) + 1) <> 7) AND ("public"."activity_log"."fee" IS NOT NULL)
GROUP BY CAST(extract(week from "public"."activity_log"."occurred_at") AS integer) ORDER BY CAST(extract(week from "public"."activity_log"."occurred_at") AS integer) ASC;

-- case: metabase_see_these_records
-- expect: cache
-- ordered: yes
SELECT "public"."purchases"."activity_id" AS "activity_id", "public"."purchases"."day" AS "day", "public"."purchases"."quantity" AS "quantity", "public"."purchases"."amount" AS "amount", "public"."purchases"."product_name" AS "product_name"
FROM "public"."purchases" WHERE ("public"."purchases"."category_name" = 'Toys & Games') AND ("public"."purchases"."amount" BETWEEN 1500 AND 1750)
ORDER BY "public"."purchases"."amount" DESC, "public"."purchases"."activity_id" ASC LIMIT 200;

-- case: metabase_join_saved_question
-- expect: cache
-- ordered: yes
SELECT "source"."store_no" AS "store_no", "source"."count" AS "count", "Question 41"."count" AS "Question 41__count", CAST("Question 41"."count" AS DOUBLE PRECISION) / NULLIF(CAST("source"."count" AS DOUBLE PRECISION), 0.0) AS "Conversion"
FROM (SELECT "public"."activity_log"."store_no" AS "store_no", COUNT(*) AS "count" FROM "public"."activity_log" WHERE "public"."activity_log"."action" = 'view' GROUP BY "public"."activity_log"."store_no") AS "source"
LEFT JOIN (SELECT "public"."activity_log"."store_no" AS "store_no", COUNT(*) AS "count" FROM "public"."activity_log" WHERE "public"."activity_log"."action" = 'purchase' GROUP BY "public"."activity_log"."store_no") AS "Question 41" ON "source"."store_no" = "Question 41"."store_no"
ORDER BY "source"."store_no" ASC;

-- case: metabase_custom_text_column
-- expect: cache
-- ordered: yes
SELECT "source"."Outlet" AS "Outlet", count(distinct "source"."product_id") AS "count", MIN("source"."day") AS "min"
FROM (SELECT "public"."activity_log"."product_id" AS "product_id", "public"."activity_log"."day" AS "day", CONCAT(UPPER(SUBSTRING("Store"."StoreName", 1, 7)), ' - ', COALESCE("Campaign"."channel", 'direct')) AS "Outlet"
  FROM "public"."activity_log" LEFT JOIN "public"."store" AS "Store" ON ("public"."activity_log"."chain_id" = "Store"."chain_id") AND ("public"."activity_log"."store_no" = "Store"."store_no") LEFT JOIN "public"."campaign" AS "Campaign" ON "public"."activity_log"."campaign_id" = "Campaign"."campaign_id") AS "source"
GROUP BY "source"."Outlet" ORDER BY "source"."Outlet" ASC;

-- case: superset_pie_with_having
-- expect: cache
-- ordered: yes
SELECT category_name AS category_name, sum(amount)/NULLIF(sum(quantity), 0) AS "Unit price" FROM public.purchases
WHERE category_name NOT IN ('Food ') AND (quantity > 0) GROUP BY category_name HAVING (COUNT(*) >= 25) ORDER BY "Unit price" DESC, 1 LIMIT 100;

-- case: superset_week_ending_saturday
-- expect: cache
-- ordered: yes
SELECT DATE_TRUNC('week', day + INTERVAL '1 day') + INTERVAL '5 days' AS day, max(amount) AS "MAX(amount)", AVG(quantity) AS "AVG(quantity)" FROM public.purchases
WHERE day >= TO_DATE('2024-07-01', 'YYYY-MM-DD') AND day < TO_DATE('2025-07-01', 'YYYY-MM-DD')
GROUP BY DATE_TRUNC('week', day + INTERVAL '1 day') + INTERVAL '5 days' ORDER BY "MAX(amount)" DESC, 1 LIMIT 10000;

-- case: superset_top_groups_as_or_list
-- expect: cache
-- ordered: yes
SELECT DATE_TRUNC('quarter', local_time) AS local_time, chain_id AS chain_id, action AS action, sum(dwell_s) AS "SUM(dwell_s)" FROM public.activity_log
WHERE local_time >= TO_TIMESTAMP('2023-04-01 00:00:00.000000', 'YYYY-MM-DD HH24:MI:SS.US') AND (chain_id = 1 AND action = 'view' OR chain_id = 3 AND action = 'cart' OR chain_id = 2 AND action = 'view')
GROUP BY DATE_TRUNC('quarter', local_time), chain_id, action ORDER BY 1, 2, 3 LIMIT 50000;

-- case: superset_virtual_dataset_with_cte
-- expect: cache
-- ordered: yes
-- set: search_path=public
SELECT supplier_name AS supplier_name, sum(margin) AS "SUM(margin)", COUNT(*) AS count
FROM (WITH sold AS (SELECT product_id, day, amount, quantity, fee FROM activity_log WHERE action IN ('purchase', 'refund'))
  SELECT s.day, i.supplier_name, p.product_name, s.amount - s.quantity * p.list_price * 0.4 - coalesce(s.fee, 0) AS margin
  FROM sold s JOIN product p ON p.product_id = s.product_id JOIN item i ON i.item_id = p.product_id) AS virtual_table
WHERE day >= TO_DATE('2025-01-01', 'YYYY-MM-DD') GROUP BY supplier_name ORDER BY "SUM(margin)" DESC, 1 LIMIT 1000;

-- case: superset_calculated_column_heatmap
-- expect: cache
-- ordered: yes
SELECT to_char(day, 'Dy') AS weekday, CASE WHEN amount < 100 THEN 'small' WHEN amount < 1000 THEN 'medium' ELSE 'large' END AS ticket, COUNT(*) AS count FROM public.purchases
GROUP BY to_char(day, 'Dy'), CASE WHEN amount < 100 THEN 'small' WHEN amount < 1000 THEN 'medium' ELSE 'large' END ORDER BY weekday ASC, ticket ASC LIMIT 10000;

-- case: superset_table_totals_row
-- expect: cache
SELECT count(DISTINCT product_name) AS "COUNT_DISTINCT(product_name)", count(DISTINCT day) AS "COUNT_DISTINCT(day)", sum(quantity) AS "SUM(quantity)" FROM public.purchases
WHERE category_name IN ('Électronique', 'garden_tools') AND amount IS NOT NULL LIMIT 1;

-- case: grafana_hourly_by_store
-- expect: cache
-- ordered: yes
SELECT floor(extract(epoch from a.occurred_at)/3600)*3600 AS "time", 'chain ' || a.chain_id AS metric, avg(a.dwell_s) AS "dwell" FROM activity_log a
WHERE a.occurred_at BETWEEN '2025-03-02T09:41:27.318Z' AND '2025-04-01T09:41:27.318Z' AND a.store_no IN ('1','2','5','8') GROUP BY 1, 2 ORDER BY 1, 2;

-- case: grafana_variable_text_value
-- expect: cache
-- ordered: yes
SELECT DISTINCT c.campaign_name AS __text, c.campaign_id AS __value FROM activity_log a JOIN campaign c ON c.campaign_id = a.campaign_id
WHERE a.occurred_at BETWEEN '2024-01-05T00:00:00Z' AND '2025-01-05T00:00:00Z' AND c.channel IN ('email','Search') ORDER BY 1;

-- case: grafana_gap_filled_series
-- expect: cache
-- ordered: yes
SELECT g.t AS "time", coalesce(d.refunds, 0) AS refunds
FROM generate_series('2025-01-01T00:00:00Z'::timestamptz, '2025-06-30T00:00:00Z'::timestamptz, '1 day') AS g(t)
LEFT JOIN (SELECT date_trunc('day', occurred_at) AS t, count(*) AS refunds FROM activity_log WHERE action = 'refund' AND occurred_at BETWEEN '2025-01-01T00:00:00Z' AND '2025-06-30T23:59:59Z' GROUP BY 1) d ON d.t = g.t ORDER BY 1;

-- case: grafana_previous_period_overlay
-- expect: cache
-- ordered: yes
SELECT floor(extract(epoch from occurred_at)/604800)*604800 AS "time", 'this year' AS metric, sum(amount) AS value FROM activity_log WHERE occurred_at BETWEEN '2025-02-01T00:00:00Z' AND '2025-08-01T00:00:00Z' GROUP BY 1
UNION ALL
SELECT floor(extract(epoch from occurred_at + interval '364 days')/604800)*604800, 'last year', sum(amount) FROM activity_log WHERE occurred_at BETWEEN '2025-02-01T00:00:00Z'::timestamptz - interval '364 days' AND '2025-08-01T00:00:00Z'::timestamptz - interval '364 days' GROUP BY 1
ORDER BY 1, 2;

-- case: grafana_gauge_apdex
-- expect: cache
SELECT round((count(*) FILTER (WHERE dwell_s <= 120) + count(*) FILTER (WHERE dwell_s > 120 AND dwell_s <= 480) / 2.0) / nullif(count(dwell_s), 0), 4) AS apdex
FROM activity_log WHERE extract(epoch from occurred_at) BETWEEN 1719792000 AND 1751328000 AND action = 'view';

-- case: tableau_month_name_crosstab
-- expect: cache
SELECT TO_CHAR(CAST("activity_log"."local_time" AS TIMESTAMP), 'FMMonth') AS "mn:local_time:nk", COUNT(DISTINCT "activity_log"."user_id") AS "ctd:user_id:ok", CAST("user"."tier" AS TEXT) AS "tier"
FROM "public"."activity_log" "activity_log"
  INNER JOIN "public"."user" "user" ON ("activity_log"."user_id" = "user"."user_id")
WHERE (CAST(TRUNC(EXTRACT(YEAR FROM "activity_log"."local_time")) AS INTEGER) IN (2023, 2025)) GROUP BY 1, 3;

-- case: tableau_fixed_first_purchase
-- expect: cache
SELECT SUM("activity_log"."amount") AS "sum:amount:ok", CAST(TRUNC(EXTRACT(YEAR FROM "t0"."__measure__0")) AS INTEGER) AS "yr:First purchase:ok", CAST(TRUNC(EXTRACT(YEAR FROM "activity_log"."day")) AS INTEGER) AS "yr:day:ok"
FROM "public"."activity_log" "activity_log"
  INNER JOIN (SELECT "activity_log"."user_id" AS "user_id", MIN((CASE WHEN ("activity_log"."action" = 'purchase') THEN "activity_log"."day" ELSE NULL END)) AS "__measure__0" FROM "public"."activity_log" "activity_log" GROUP BY 1) "t0" ON ("activity_log"."user_id" = "t0"."user_id")
GROUP BY 2, 3;

-- case: tableau_group_and_wildcard
-- expect: cache
SELECT (CASE WHEN (CAST("country"."country_name" AS TEXT) IN ('Deutschland', 'Österreich')) THEN 'DACH' WHEN (CAST("country"."country_name" AS TEXT) IN ('United States', 'brasil')) THEN 'Americas' ELSE 'Other' END) AS "Country (group)", SUM(1) AS "sum:Number of Records:ok", SUM(CAST("activity_log"."quantity" AS BIGINT)) AS "sum:quantity:ok"
FROM "public"."activity_log" "activity_log"
  INNER JOIN "public"."user" "user" ON ("activity_log"."user_id" = "user"."user_id")
  INNER JOIN "public"."city" "city" ON ("user"."city_id" = "city"."city_id")
  INNER JOIN "public"."country" "country" ON ("city"."country_id" = "country"."country_id")
WHERE (STRPOS(CAST(LOWER(CAST("user"."email" AS TEXT)) AS TEXT), CAST('.org' AS TEXT)) > 0) GROUP BY 1;

-- case: tableau_percent_of_table_scoped_total
-- expect: cache
SELECT CAST("purchases"."category_name" AS TEXT) AS "category_name", (CASE WHEN MIN("t0"."__measure__0") = 0 THEN NULL ELSE CAST(SUM("purchases"."amount") AS DOUBLE PRECISION) / MIN("t0"."__measure__0") END) AS "usr:Share:ok"
FROM "public"."purchases" "purchases"
  CROSS JOIN (SELECT SUM("purchases"."amount") AS "__measure__0" FROM "public"."purchases" "purchases" HAVING (COUNT(1) > 0)) "t0"
GROUP BY 1;

-- case: tableau_week_with_exclusions
-- expect: cache
SELECT (DATE_TRUNC( 'DAY', CAST("activity_log"."day" AS DATE) ) + (-EXTRACT(DOW FROM "activity_log"."day") * INTERVAL '1 DAY')) AS "twk:day:ok", (CASE WHEN SUM("activity_log"."quantity") = 0 THEN NULL ELSE CAST(SUM("activity_log"."amount") AS DOUBLE PRECISION) / SUM("activity_log"."quantity") END) AS "usr:Unit price:ok"
FROM "public"."activity_log" "activity_log"
  LEFT JOIN "public"."campaign" "campaign" ON ("activity_log"."campaign_id" = "campaign"."campaign_id")
WHERE ((NOT ("campaign"."campaign_name" IN ('Campaign 3', 'Campaign 14')) OR ("campaign"."campaign_name" IS NULL)) AND ("activity_log"."day" >= (DATE '2025-04-06')) AND ("activity_log"."action" = 'purchase')) GROUP BY 1;

-- case: tableau_scatter_condition_filter
-- expect: cache
SELECT "activity_log"."product_id" AS "product_id", AVG("activity_log"."dwell_s") AS "avg:dwell_s:ok", STDDEV_SAMP("activity_log"."amount") AS "std:amount:ok"
FROM "public"."activity_log" "activity_log"
  INNER JOIN (SELECT "activity_log"."product_id" AS "product_id", SUM("activity_log"."quantity") AS "__measure__0" FROM "public"."activity_log" "activity_log" GROUP BY 1 HAVING (SUM("activity_log"."quantity") > 170)) "t0" ON ("activity_log"."product_id" = "t0"."product_id")
WHERE ("activity_log"."chain_id" = 2) GROUP BY 1;

-- case: powerbi_card_measures
-- expect: cache
select sum("rows"."fee") as "a0", count(1) as "a1", min("rows"."local_time") as "a2"
from (select "_"."fee", "_"."local_time" from (select "activity_id", "user_id", "product_id", "campaign_id", "chain_id", "store_no", "action", "quantity", "amount", "fee", "dwell_s", "occurred_at", "local_time", "day", "note" from "public"."activity_log" "$Table") "_"
  where ("_"."action" = 'refund' and "_"."local_time" < timestamp '2025-01-01 00:00:00') and "_"."local_time" >= timestamp '2024-01-01 00:00:00') "rows";

-- case: powerbi_matrix_null_key_join
-- expect: cache
-- ordered: yes
select "_"."channel", "_"."action", "_"."a0"
from (select "rows"."channel" as "channel", "rows"."action" as "action", sum(cast("rows"."quantity" as decimal)) as "a0"
  from (select "$Outer"."action", "$Outer"."quantity", "$Inner"."channel" from "public"."activity_log" "$Outer"
    left outer join "public"."campaign" "$Inner" on ("$Outer"."campaign_id" = "$Inner"."campaign_id" or "$Outer"."campaign_id" is null and "$Inner"."campaign_id" is null)) "rows"
  group by "channel", "action") "_"
where not "_"."a0" is null order by "_"."channel", "_"."action" limit 1000001;

-- case: powerbi_date_hierarchy_drill
-- expect: cache
-- ordered: yes
select "_"."c7", "_"."c8", "_"."a0"
from (select "rows"."c7" as "c7", "rows"."c8" as "c8", sum("rows"."amount") as "a0"
  from (select "_"."amount", "_"."c7", "_"."c8" from (select "amount", "category_name", extract(year from "day") as "c7", extract(month from "day") as "c8" from "public"."purchases" "$Table") "_" where "_"."c7" = 2024 and "_"."category_name" in ('Books', 'Food')) "rows"
  group by "c7", "c8") "_"
where not "_"."a0" is null order by "_"."c7", "_"."c8" limit 1000001;

-- case: powerbi_slicer_with_data
-- expect: cache
-- ordered: yes
select "_"."StoreName" from (select "rows"."StoreName" as "StoreName", count(1) as "a0"
  from (select "$Inner"."StoreName" from (select "_"."chain_id" as "t0_0", "_"."store_no" as "t1_0" from "public"."activity_log" "_" where "_"."amount" >= cast(1900 as decimal)) "$Outer"
    inner join "public"."store" "$Inner" on ("$Outer"."t0_0" = "$Inner"."chain_id" and "$Outer"."t1_0" = "$Inner"."store_no")) "rows" group by "StoreName") "_"
where "_"."a0" > 0 order by "_"."StoreName" limit 101;

-- case: looker_pivot_by_action
-- expect: cache
-- ordered: yes
/* Looker Query Context '{"user_id":118,"history_slug":"f41a07","instance_slug":"77ac09"}' */
SELECT * FROM (SELECT *, DENSE_RANK() OVER (ORDER BY z___min_rank) AS z___pivot_row_rank, RANK() OVER (PARTITION BY z__pivot_col_rank ORDER BY z___min_rank) AS z__pivot_col_ordering
  FROM (SELECT *, MIN(z___rank) OVER (PARTITION BY "category.category_name") AS z___min_rank
    FROM (SELECT *, RANK() OVER (ORDER BY "category.category_name" ASC, z__pivot_col_rank) AS z___rank
      FROM (SELECT *, DENSE_RANK() OVER (ORDER BY "activity_log.action" NULLS LAST) AS z__pivot_col_rank
        FROM (SELECT activity_log."action" AS "activity_log.action", category."category_name" AS "category.category_name", COALESCE(SUM(activity_log."quantity"), 0) AS "activity_log.units"
          FROM "public"."activity_log" AS activity_log LEFT JOIN "public"."product" AS product ON (activity_log."product_id") = (product."product_id") LEFT JOIN "public"."category" AS category ON (product."category_id") = (category."category_id")
          GROUP BY 1, 2) ww) bb WHERE z__pivot_col_rank <= 16384) aa) xx) zz
WHERE (z__pivot_col_rank <= 50) AND (z___pivot_row_rank <= 500 OR z__pivot_col_ordering = 1) ORDER BY z___pivot_row_rank, z__pivot_col_rank;

-- case: looker_relative_years_subselect
-- expect: cache
-- ordered: yes
SELECT (DATE(activity_log."occurred_at" AT TIME ZONE 'Europe/Paris')) AS "activity_log.occurred_date", COALESCE(SUM(activity_log."fee"), 0) AS "activity_log.total_fee"
FROM "public"."activity_log" AS activity_log
WHERE ((( activity_log."occurred_at" ) >= ((SELECT (DATE_TRUNC('year', CURRENT_TIMESTAMP AT TIME ZONE 'Europe/Paris') + (-24 || ' year')::INTERVAL) AT TIME ZONE 'Europe/Paris')) AND ( activity_log."occurred_at" ) < ((SELECT (DATE_TRUNC('year', CURRENT_TIMESTAMP AT TIME ZONE 'Europe/Paris') + (1 || ' year')::INTERVAL) AT TIME ZONE 'Europe/Paris'))))
GROUP BY 1 ORDER BY 1 DESC FETCH NEXT 90 ROWS ONLY;

-- case: looker_referrer_self_join
-- expect: cache
-- ordered: yes
SELECT referrer."tier" AS "referrer.tier", buyer."tier" AS "buyer.tier", COUNT(DISTINCT buyer."user_id") AS "buyer.count", COALESCE(SUM(CASE WHEN (activity_log."action" = 'purchase') THEN activity_log."amount" ELSE NULL END), 0) AS "activity_log.revenue"
FROM "public"."activity_log" AS activity_log
LEFT JOIN "public"."user" AS buyer ON (activity_log."user_id") = (buyer."user_id")
LEFT JOIN "public"."user" AS referrer ON (buyer."referrer_id") = (referrer."user_id")
WHERE (referrer."user_id") IS NOT NULL GROUP BY 1, 2 ORDER BY 4 DESC, 1, 2 FETCH NEXT 500 ROWS ONLY;

-- case: looker_fiscal_quarter_measure_filter
-- expect: cache
-- ordered: yes
SELECT (TO_CHAR(DATE_TRUNC('quarter', purchases."day" + INTERVAL '-3 month'), 'YYYY-"Q"Q')) AS "purchases.fiscal_quarter", purchases."product_name" AS "purchases.product_name", AVG(purchases."amount") AS "purchases.average_amount"
FROM "public"."purchases" AS purchases WHERE (purchases."product_name") LIKE 'Widget%' AND (purchases."category_name" <> 'books' OR purchases."category_name" IS NULL)
GROUP BY (DATE_TRUNC('quarter', purchases."day" + INTERVAL '-3 month')), 2 HAVING (COUNT(*) > 1) ORDER BY 3 DESC, 1, 2 FETCH NEXT 50 ROWS ONLY;

-- case: lightdash_median_by_plan
-- expect: cache
-- ordered: yes
SELECT "user".profile->>'plan' AS "user_plan", DATE_TRUNC('YEAR', "activity_log".occurred_at) AS "activity_log_occurred_at_year", PERCENTILE_CONT(0.5) WITHIN GROUP (ORDER BY "activity_log".dwell_s) AS "activity_log_median_dwell", COUNT(DISTINCT "activity_log".product_id) AS "activity_log_products"
FROM "shop"."public"."activity_log" AS "activity_log" LEFT OUTER JOIN "shop"."public"."user" AS "user" ON ("activity_log".user_id) = ("user".user_id)
WHERE ((("user".is_business) = false) AND (("activity_log".day) >= ('2023-06-01'))) GROUP BY 1,2 ORDER BY "activity_log_occurred_at_year" DESC, "user_plan" LIMIT 500;

-- case: lightdash_fanout_key_cte
-- expect: cache
-- ordered: yes
WITH cte_keys_product AS (SELECT DISTINCT "activity_log".chain_id AS "activity_log_chain_id", "product".product_id AS "pk_product_id" FROM "shop"."public"."activity_log" AS "activity_log" LEFT OUTER JOIN "shop"."public"."product" AS "product" ON ("activity_log".product_id) = ("product".product_id) WHERE (("activity_log".action) IN ('refund'))),
cte_metrics_product AS (SELECT k."activity_log_chain_id", AVG("product".list_price) AS "product_average_price" FROM cte_keys_product k LEFT JOIN "shop"."public"."product" AS "product" ON k."pk_product_id" = "product".product_id GROUP BY 1),
cte_unaffected AS (SELECT "activity_log".chain_id AS "activity_log_chain_id", SUM("activity_log".amount) AS "activity_log_total" FROM "shop"."public"."activity_log" AS "activity_log" WHERE (("activity_log".action) IN ('refund')) GROUP BY 1)
SELECT u.*, m."product_average_price" FROM cte_unaffected u INNER JOIN cte_metrics_product m ON (u."activity_log_chain_id" = m."activity_log_chain_id" OR (u."activity_log_chain_id" IS NULL AND m."activity_log_chain_id" IS NULL)) ORDER BY "activity_log_chain_id" LIMIT 500;

-- case: dbt_accepted_values_test
-- expect: cache
/* {"app": "dbt", "profile_name": "shop", "target_name": "prod", "node_id": "test.shop.accepted_values_activity_log_action"} */
with all_values as (select action as value_field, count(*) as n_records from "shop"."public"."activity_log" group by action)
select * from all_values where value_field not in ('view', 'cart', 'purchase');

-- case: dbt_mart_with_import_ctes
-- expect: cache
with events as (select * from "shop"."public"."activity_log"), stores as (select * from "shop"."public"."store"), cities as (select * from "shop"."public"."city"),
joined as (select events.*, cities.city_name from events inner join stores on events.chain_id = stores.chain_id and events.store_no = stores.store_no inner join cities on stores.city_id = cities.city_id),
final as (select city_name, cast(date_trunc('year', day) as date) as order_year, sum(case when action = 'purchase' then amount else 0 end) as gross, sum(case when action = 'refund' then abs(amount) else 0 end) as refunded, max(occurred_at) as last_event_at from joined group by 1, 2)
select * from final;

-- case: django_aggregate_over_annotation
-- expect: cache
SELECT AVG("spent"), MAX("orders"), COUNT(*) FROM (SELECT "activity_log"."user_id" AS "user_id", SUM("activity_log"."amount") AS "spent", COUNT("activity_log"."activity_id") AS "orders"
FROM "activity_log" INNER JOIN "user" ON ("activity_log"."user_id" = "user"."user_id") WHERE ("activity_log"."action" = 'purchase' AND UPPER("user"."email"::text) LIKE UPPER('%@example.com')) GROUP BY 1) subquery;

-- case: django_iso_week_exclude
-- expect: cache
-- ordered: yes
-- set: TimeZone=UTC
SELECT EXTRACT(ISOYEAR FROM "activity_log"."occurred_at" AT TIME ZONE 'America/Toronto') AS "year", EXTRACT(WEEK FROM "activity_log"."occurred_at" AT TIME ZONE 'America/Toronto') AS "week", SUM(("activity_log"."quantity" * "product"."list_price")) AS "list_value"
FROM "activity_log" INNER JOIN "product" ON ("activity_log"."product_id" = "product"."product_id")
WHERE (NOT ("activity_log"."campaign_id" IN (2, 7, 11) AND "activity_log"."campaign_id" IS NOT NULL) AND "product"."weight_kg" < 250.0) GROUP BY 1, 2 ORDER BY 1 ASC, 2 ASC;

-- case: django_reverse_relation_counts
-- expect: cache
-- ordered: yes
SELECT "category"."category_id", "category"."category_name", COUNT(DISTINCT "product"."product_id") AS "products", COUNT("activity_log"."activity_id") FILTER (WHERE "activity_log"."day" >= '2025-09-01'::date) AS "recent"
FROM "category" LEFT OUTER JOIN "product" ON ("category"."category_id" = "product"."category_id") LEFT OUTER JOIN "activity_log" ON ("product"."product_id" = "activity_log"."product_id")
GROUP BY "category"."category_id" ORDER BY 4 DESC, "category"."category_id" ASC;

-- case: sqlalchemy_bound_grain_and_limit
-- expect: cache
-- ordered: yes
-- params: ["month", "purchase", "refund", "2024-03-01", "12"]
SELECT date_trunc($1::VARCHAR, activity_log.local_time) AS period, sum(activity_log.fee) / CAST(count(activity_log.activity_id) AS NUMERIC) AS fee_per_order FROM activity_log
WHERE activity_log.action IN ($2::VARCHAR, $3::VARCHAR) AND activity_log.day >= $4::DATE GROUP BY period ORDER BY period LIMIT $5::INTEGER;

-- case: sqlalchemy_entity_with_subquery
-- expect: cache
-- ordered: yes
-- params: ["purchase", "2", "10"]
SELECT "user".user_id, "user".user_name, "user".email, anon_1.total FROM "user"
JOIN (SELECT activity_log.user_id AS user_id, sum(activity_log.amount) AS total FROM activity_log WHERE activity_log.action = $1::VARCHAR GROUP BY activity_log.user_id HAVING count(*) >= $2::INTEGER) AS anon_1 ON "user".user_id = anon_1.user_id
WHERE "user".is_business IS true ORDER BY anon_1.total DESC, "user".user_id LIMIT $3::INTEGER;

-- case: asyncpg_any_array_filters
-- expect: cache
-- ordered: yes
-- params: ["{1,4,5}", "{silver,gold}", "2024-01-01", "2024-12-31"]
SELECT p.category_id, u.tier, count(*) AS events, round(avg(a.dwell_s)::numeric, 1) AS dwell FROM activity_log a JOIN product p USING (product_id) JOIN "user" u USING (user_id)
WHERE p.category_id = ANY($1::int[]) AND u.tier = ANY($2::tier[]) AND a.day BETWEEN $3 AND $4 GROUP BY 1, 2 ORDER BY 1, 2;

-- case: nodepg_keyset_page_of_totals
-- expect: cache
-- ordered: yes
-- params: ["purchase", "15000", "200", "25"]
SELECT product_id, total FROM (SELECT product_id, sum(amount) AS total FROM activity_log WHERE action = $1 GROUP BY product_id) t
WHERE (total, product_id) < ($2, $3) ORDER BY total DESC, product_id DESC LIMIT $4;

-- case: nodepg_prisma_group_by
-- expect: cache
-- ordered: yes
-- params: ["2025-01-01 00:00:00", "cart", "view", "0"]
SELECT COUNT(*) AS "_count$_all", SUM("public"."activity_log"."quantity") AS "_sum$quantity", MAX("public"."activity_log"."occurred_at") AS "_max$occurred_at", "public"."activity_log"."campaign_id" FROM "public"."activity_log"
WHERE ("public"."activity_log"."local_time" >= $1 AND "public"."activity_log"."action" IN ($2,$3) AND (NOT "public"."activity_log"."campaign_id" IS NULL)) GROUP BY "public"."activity_log"."campaign_id" ORDER BY "public"."activity_log"."campaign_id" ASC OFFSET $4;

-- case: nodepg_kpi_tiles
-- expect: cache
-- params: ["2025-10-01", "3"]
SELECT (SELECT count(DISTINCT user_id) FROM activity_log WHERE day >= $1 AND chain_id = $2) AS visitors, (SELECT coalesce(sum(amount), 0) FROM activity_log WHERE day >= $1 AND chain_id = $2 AND action = 'purchase') AS revenue,
  (SELECT jsonb_object_agg(action, n) FROM (SELECT action, count(*) AS n FROM activity_log WHERE day >= $1 AND chain_id = $2 GROUP BY action) x) AS by_action;

-- case: redash_year_over_year_columns
-- expect: cache
-- ordered: yes
/* Username: ops@example.com, query_id: 310, Queue: queries, Job ID: 5c1e7a90 */
select extract(month from day)::int as month, sum(amount) filter (where extract(year from day) = 2024) as y2024, sum(amount) filter (where extract(year from day) = 2025) as y2025,
  to_char(100 * (sum(amount) filter (where extract(year from day) = 2025) / sum(amount) filter (where extract(year from day) = 2024) - 1), 'SG990.0"%"') as growth
from purchases group by month order by month LIMIT 1000;

-- case: analyst_top_three_per_category
-- expect: cache
-- ordered: yes
select category_name, product_name, revenue, place from (select category_name, product_name, sum(amount) as revenue, row_number() over (partition by category_name order by sum(amount) desc, product_name) as place from purchases where day >= date '2024-01-01' group by 1, 2) ranked
where place <= 3 order by category_name, place;

-- case: analyst_funnel
-- expect: cache
-- ordered: yes
with steps as (select user_id, bool_or(action = 'view') as viewed, bool_or(action = 'cart') as carted, bool_or(action = 'purchase') as bought from activity_log where day between '2025-01-01' and '2025-06-30' group by user_id)
select u.tier, count(*) filter (where viewed) as viewed, count(*) filter (where viewed and carted) as carted, count(*) filter (where viewed and carted and bought) as bought
from steps join "user" u using (user_id) group by u.tier order by u.tier;

-- case: analyst_rfm_segments
-- expect: cache
-- ordered: yes
with per_user as (select user_id, date '2026-01-01' - max(day) as recency, count(*) as frequency, sum(amount) as monetary from activity_log where action = 'purchase' group by 1),
scored as (select *, ntile(4) over (order by recency desc, user_id) as r, ntile(4) over (order by monetary, user_id) as m from per_user)
select r, m, count(*) as users, round(avg(frequency), 2) as orders, round(avg(monetary)) as spend from scored group by r, m order by r, m;

-- case: analyst_abc_classes
-- expect: cache
-- ordered: yes
with revenue as (select i.supplier_name, a.product_id, sum(a.amount) as revenue from activity_log a join item i on i.item_id = a.product_id where a.action = 'purchase' group by 1, 2),
running as (select *, sum(revenue) over (order by revenue desc, product_id) / sum(revenue) over () as share from revenue)
select case when share <= 0.8 then 'A' when share <= 0.95 then 'B' else 'C' end as class, count(*) as products, count(distinct supplier_name) as suppliers, sum(revenue) as revenue from running group by 1 order by 1;

-- case: analyst_cube_home_or_away
-- expect: cache
-- ordered: yes
select home.country_id = away.country_id as domestic, a.chain_id, grouping(home.country_id = away.country_id, a.chain_id) as level, count(*) as orders, round(avg(a.amount), 2) as ticket
from activity_log a, "user" u, city home, store s, city away
where u.user_id = a.user_id and home.city_id = u.city_id and s.chain_id = a.chain_id and s.store_no = a.store_no and away.city_id = s.city_id and a.action = 'purchase'
group by cube (home.country_id = away.country_id, a.chain_id) order by 3, 1, 2;

-- case: analyst_best_day_per_store
-- expect: cache
-- ordered: yes
select distinct on (chain_id, store_no) chain_id, store_no, day, sum(amount) as revenue from activity_log where action = 'purchase' and day >= '2025-01-01'
group by chain_id, store_no, day order by chain_id, store_no, revenue desc, day;

-- case: analyst_sales_by_rating
-- expect: cache
-- ordered: yes
select coalesce(round(r.stars)::text, 'unrated') as rating, count(distinct a.product_id) as products, sum(a.amount) filter (where a.action = 'purchase') as revenue, round(avg((a.action = 'refund')::int), 4) as refund_rate
from activity_log a left join (select product_id, avg(stars) as stars from review group by product_id) r on r.product_id = a.product_id group by 1 order by 1;

-- case: analyst_above_category_average
-- expect: cache
-- ordered: yes
select p.category_name, count(*) as big_orders, min(p.amount) as smallest from purchases p
join (select category_name, avg(amount) as mean from purchases group by 1) c on c.category_name = p.category_name
where p.amount > 1.5 * c.mean group by 1 order by 1;

-- case: analyst_lapsed_products_except
-- expect: cache
-- ordered: yes
select product_name from purchases where day >= '2025-01-01' and day < '2025-12-30'
except
select product_name from purchases where day >= '2025-12-30' and quantity >= 8
order by 1;

-- case: analyst_price_and_dwell_statistics
-- expect: cache
-- ordered: yes
select c.category_name, round(corr(a.amount, a.quantity)::numeric, 4) as correlation, round(var_samp(a.quantity), 4) as quantity_variance, mode() within group (order by a.quantity) as usual_quantity, round(sum(a.dwell_s * a.quantity)::numeric / nullif(sum(a.quantity), 0), 2) as weighted_dwell
from activity_log a join product p using (product_id) join category c using (category_id) where a.action = 'purchase' group by 1 order by 1;

-- case: analyst_shifts_from_values
-- expect: cache
-- ordered: yes
select shift.name, count(*) as events, sum(a.amount) as net from activity_log a
join (values ('night', 0, 5), ('morning', 6, 11), ('afternoon', 12, 17), ('evening', 18, 23)) as shift(name, first_hour, last_hour) on extract(hour from a.local_time) between shift.first_hour and shift.last_hour
where a.day >= '2024-01-01' group by shift.name, shift.first_hour order by shift.first_hour;

-- case: analyst_new_versus_established
-- expect: cache
-- ordered: yes
-- set: TimeZone=Europe/Madrid
select to_char(a.occurred_at, 'YYYY-MM') as month, case when a.day - u.signup_date < 365 then 'first year' else 'established' end as tenure, count(distinct a.user_id) as buyers, sum(a.amount) as revenue, round(100 * sum(a.amount) / sum(sum(a.amount)) over (partition by to_char(a.occurred_at, 'YYYY-MM')), 1) as pct
from activity_log a join "user" u on u.user_id = a.user_id where a.action = 'purchase' and a.day >= u.signup_date and u.profile ? 'plan' group by 1, 2 order by 1, 2;

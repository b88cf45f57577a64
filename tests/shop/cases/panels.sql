-- case: metabase_average_refund_scalar
-- expect: cache
/* Metabase:: userID: 12 queryType: MBQL queryHash: 9be207c4f1 */
SELECT AVG("public"."activity_log"."amount") AS "avg" FROM "public"."activity_log" WHERE ("public"."activity_log"."action" = 'refund') AND ("public"."activity_log"."campaign_id" IS NOT NULL);

-- case: metabase_quarterly_fees_by_chain
-- expect: cache
-- ordered: yes
-- set: TimeZone=America/Sao_Paulo
SELECT DATE_TRUNC('quarter', "public"."activity_log"."occurred_at") AS "occurred_at", "public"."activity_log"."chain_id" AS "chain_id", SUM("public"."activity_log"."fee") AS "sum"
FROM "public"."activity_log"
GROUP BY DATE_TRUNC('quarter', "public"."activity_log"."occurred_at"), "public"."activity_log"."chain_id"
ORDER BY DATE_TRUNC('quarter', "public"."activity_log"."occurred_at") ASC, "public"."activity_log"."chain_id" ASC;

-- case: metabase_binned_amount_histogram
-- expect: cache
-- ordered: yes
SELECT FLOOR(("public"."activity_log"."amount" / 250.0)) * 250.0 AS "amount", COUNT(*) AS "count"
FROM "public"."activity_log" WHERE ("public"."activity_log"."action" = 'purchase') AND "public"."activity_log"."quantity" BETWEEN 1 AND 6
GROUP BY FLOOR(("public"."activity_log"."amount" / 250.0)) * 250.0 ORDER BY FLOOR(("public"."activity_log"."amount" / 250.0)) * 250.0 ASC;

-- case: metabase_joined_subselect_enum_filter
-- expect: cache
-- ordered: yes
SELECT CAST(DATE_TRUNC('year', "User"."signup_date") AS date) AS "User__signup_date", count(distinct "public"."activity_log"."product_id") AS "count", SUM("public"."activity_log"."quantity") AS "sum"
FROM "public"."activity_log" LEFT JOIN (SELECT "public"."user"."user_id" AS "user_id", "public"."user"."user_name" AS "user_name", "public"."user"."city_id" AS "city_id", "public"."user"."referrer_id" AS "referrer_id", "public"."user"."tier" AS "tier", "public"."user"."is_business" AS "is_business", "public"."user"."signup_date" AS "signup_date", "public"."user"."email" AS "email", "public"."user"."external_id" AS "external_id", "public"."user"."profile" AS "profile" FROM "public"."user") AS "User" ON "public"."activity_log"."user_id" = "User"."user_id"
WHERE ("User"."tier" = CAST('gold' AS "tier")) OR ("User"."tier" = CAST('silver' AS "tier"))
GROUP BY CAST(DATE_TRUNC('year', "User"."signup_date") AS date) ORDER BY CAST(DATE_TRUNC('year', "User"."signup_date") AS date) ASC;

-- case: metabase_previous_years_day_of_month
-- expect: cache
-- ordered: yes
-- set: TimeZone=Europe/London
SELECT CAST(extract(day from "public"."activity_log"."occurred_at") AS integer) AS "occurred_at", COUNT(*) AS "count", AVG("public"."activity_log"."dwell_s") AS "avg"
FROM "public"."activity_log"
WHERE ("public"."activity_log"."occurred_at" >= DATE_TRUNC('year', (NOW() + INTERVAL '-15 year'))) AND ("public"."activity_log"."occurred_at" < DATE_TRUNC('year', NOW())) AND ("public"."activity_log"."action" = 'view')
GROUP BY CAST(extract(day from "public"."activity_log"."occurred_at") AS integer) ORDER BY CAST(extract(day from "public"."activity_log"."occurred_at") AS integer) ASC;

-- case: metabase_contains_filter_bound
-- expect: cache
-- ordered: yes
-- params: ["%gadget%"]
SELECT "product__via__product_id"."sku" AS "product__via__product_id__sku", SUM(CASE WHEN "public"."activity_log"."action" = 'refund' THEN "public"."activity_log"."amount" ELSE 0.0 END) AS "Refunded", COUNT(*) AS "count"
FROM "public"."activity_log" LEFT JOIN "public"."product" AS "product__via__product_id" ON "public"."activity_log"."product_id" = "product__via__product_id"."product_id"
WHERE LOWER("product__via__product_id"."product_name") LIKE $1
GROUP BY "product__via__product_id"."sku" ORDER BY "Refunded" ASC, "product__via__product_id"."sku" ASC LIMIT 20;

-- case: metabase_average_of_daily_counts
-- expect: cache
-- ordered: yes
SELECT CAST(DATE_TRUNC('month', "source"."day") AS date) AS "day", AVG("source"."count") AS "avg", MAX("source"."sum") AS "max"
FROM (SELECT "public"."purchases"."day" AS "day", COUNT(*) AS "count", SUM("public"."purchases"."quantity") AS "sum" FROM "public"."purchases" WHERE "public"."purchases"."category_name" = 'Toys & Games' GROUP BY "public"."purchases"."day" ORDER BY "public"."purchases"."day" ASC) AS "source"
GROUP BY CAST(DATE_TRUNC('month', "source"."day") AS date) ORDER BY CAST(DATE_TRUNC('month', "source"."day") AS date) ASC;

-- case: metabase_discount_column_spread
-- expect: cache
-- ordered: yes
SELECT "source"."Pricing" AS "Pricing", STDDEV_POP("source"."amount") AS "stddev", MIN("source"."Gap") AS "min", MAX("source"."Gap") AS "max"
FROM (SELECT "public"."activity_log"."action" AS "action", "public"."activity_log"."amount" AS "amount", ("public"."activity_log"."quantity" * "Product"."list_price") - "public"."activity_log"."amount" AS "Gap", CASE WHEN "public"."activity_log"."amount" < ("public"."activity_log"."quantity" * "Product"."list_price") THEN 'Discounted' ELSE 'Full price' END AS "Pricing" FROM "public"."activity_log" LEFT JOIN "public"."product" AS "Product" ON "public"."activity_log"."product_id" = "Product"."product_id") AS "source"
WHERE "source"."action" = 'purchase' GROUP BY "source"."Pricing" ORDER BY "source"."Pricing" ASC;

-- case: metabase_weekly_running_count_per_action
-- expect: cache
-- ordered: yes
-- set: TimeZone=Pacific/Auckland
SELECT "source"."action" AS "action", "source"."occurred_at" AS "occurred_at", SUM(COUNT(*)) OVER (PARTITION BY "source"."action" ORDER BY "source"."occurred_at" ASC ROWS UNBOUNDED PRECEDING) AS "count"
FROM (SELECT "public"."activity_log"."action" AS "action", DATE_TRUNC('week', "public"."activity_log"."occurred_at") AS "occurred_at" FROM "public"."activity_log" WHERE ("public"."activity_log"."occurred_at" >= timestamp with time zone '2025-02-01 00:00:00.000+13:00') AND ("public"."activity_log"."occurred_at" < timestamp with time zone '2025-08-01 00:00:00.000+12:00')) AS "source"
GROUP BY "source"."action", "source"."occurred_at" ORDER BY "source"."action" ASC, "source"."occurred_at" ASC;

-- case: metabase_pivot_campaign_by_business_flag
-- expect: cache
-- ordered: yes
SELECT "source"."campaign__via__campaign_id__campaign_name" AS "campaign__via__campaign_id__campaign_name", "source"."user__via__user_id__is_business" AS "user__via__user_id__is_business", "source"."pivot-grouping" AS "pivot-grouping", AVG("source"."amount") AS "avg", COUNT(*) AS "count"
FROM (SELECT "public"."activity_log"."amount" AS "amount", "public"."activity_log"."note" AS "note", ABS(0) AS "pivot-grouping", "campaign__via__campaign_id"."campaign_name" AS "campaign__via__campaign_id__campaign_name", "user__via__user_id"."is_business" AS "user__via__user_id__is_business" FROM "public"."activity_log" LEFT JOIN "public"."campaign" AS "campaign__via__campaign_id" ON "public"."activity_log"."campaign_id" = "campaign__via__campaign_id"."campaign_id" LEFT JOIN "public"."user" AS "user__via__user_id" ON "public"."activity_log"."user_id" = "user__via__user_id"."user_id") AS "source"
WHERE ("source"."note" IS NULL) OR ("source"."note" = '')
GROUP BY "source"."campaign__via__campaign_id__campaign_name", "source"."user__via__user_id__is_business", "source"."pivot-grouping"
ORDER BY "source"."campaign__via__campaign_id__campaign_name" ASC, "source"."user__via__user_id__is_business" ASC, "source"."pivot-grouping" ASC;

-- case: superset_pie_units_by_category
-- expect: cache
-- ordered: yes
SELECT category_name AS category_name, sum(quantity) AS "SUM(quantity)" FROM public.purchases
WHERE day >= TO_DATE('2023-04-01', 'YYYY-MM-DD') AND day < TO_DATE('2024-04-01', 'YYYY-MM-DD') AND (category_name NOT IN ('Food ', 'garden_tools'))
GROUP BY category_name ORDER BY "SUM(quantity)" DESC, 1 LIMIT 100;

-- case: superset_week_ending_custom_metric
-- expect: cache
-- ordered: yes
SELECT DATE_TRUNC('week', local_time) + INTERVAL '6 days' AS local_time, SUM(fee) / NULLIF(SUM(amount), 0) AS "Take rate" FROM public.activity_log
WHERE local_time >= TO_TIMESTAMP('2025-03-03 00:00:00.000000', 'YYYY-MM-DD HH24:MI:SS.US') AND local_time < TO_TIMESTAMP('2025-09-01 00:00:00.000000', 'YYYY-MM-DD HH24:MI:SS.US') AND action IN ('purchase')
GROUP BY DATE_TRUNC('week', local_time) + INTERVAL '6 days' ORDER BY "Take rate" DESC, 1 LIMIT 10000;

-- case: superset_virtual_supplier_table_having
-- expect: cache
-- ordered: yes
-- set: search_path=public
SELECT supplier_name AS supplier_name, category_name AS category_name, COUNT(*) AS count, AVG(amount) AS "AVG(amount)", max(list_price) AS "MAX(list_price)"
FROM (SELECT l.*, p.list_price, p.sku, c.category_name, i.supplier_name
  FROM activity_log l JOIN product p ON p.product_id = l.product_id JOIN item i ON i.item_id = p.product_id -- one supplier per product
  JOIN category c ON c.category_id = p.category_id) AS virtual_table
WHERE amount IS NOT NULL AND (quantity > 0) GROUP BY supplier_name, category_name HAVING (COUNT(*) > 10) ORDER BY count DESC, 1, 2 LIMIT 1000;

-- case: superset_top_stores_daily_series
-- expect: cache
-- ordered: yes
SELECT DATE_TRUNC('day', occurred_at) AS occurred_at, chain_id AS chain_id, store_no AS store_no, count(DISTINCT user_id) AS "COUNT_DISTINCT(user_id)"
FROM public.activity_log JOIN (SELECT chain_id AS chain_id__, store_no AS store_no__, COUNT(*) AS mme_inner__ FROM public.activity_log WHERE occurred_at >= TO_TIMESTAMP('2025-05-01 00:00:00.000000', 'YYYY-MM-DD HH24:MI:SS.US') AND occurred_at < TO_TIMESTAMP('2025-07-01 00:00:00.000000', 'YYYY-MM-DD HH24:MI:SS.US') GROUP BY chain_id, store_no ORDER BY mme_inner__ DESC, chain_id, store_no LIMIT 8) AS series_limit ON chain_id = chain_id__ AND store_no = store_no__
WHERE occurred_at >= TO_TIMESTAMP('2025-05-01 00:00:00.000000', 'YYYY-MM-DD HH24:MI:SS.US') AND occurred_at < TO_TIMESTAMP('2025-07-01 00:00:00.000000', 'YYYY-MM-DD HH24:MI:SS.US')
GROUP BY DATE_TRUNC('day', occurred_at), chain_id, store_no ORDER BY "COUNT_DISTINCT(user_id)" DESC, 1, 2, 3 LIMIT 10000;

-- case: superset_table_summary_row
-- expect: cache
SELECT count(DISTINCT product_name) AS "COUNT_DISTINCT(product_name)", AVG(quantity) AS "AVG(quantity)", max(amount) AS "MAX(amount)" FROM public.purchases
WHERE category_name IN ('Électronique', '100% Cotton') AND amount >= 100 LIMIT 50000;

-- case: superset_dependent_filter_values
-- expect: cache
-- ordered: yes
SELECT note AS note FROM public.activity_log WHERE action IN ('refund', 'cart') AND chain_id IN (2) GROUP BY note ORDER BY note ASC LIMIT 1000;

-- case: grafana_hourly_events_by_chain
-- expect: cache
-- ordered: yes
SELECT floor(extract(epoch from occurred_at)/3600)*3600 AS "time", 'chain ' || chain_id AS metric, count(*) AS value
FROM activity_log WHERE occurred_at BETWEEN '2025-10-06T09:41:27.318Z' AND '2025-10-20T09:41:27.318Z' AND action IN ('view','cart') GROUP BY 1, 2 ORDER BY 1, 2;

-- case: grafana_order_value_band_by_tier
-- expect: cache
-- ordered: yes
SELECT floor(extract(epoch from a.occurred_at)/43200)*43200 AS "time", u.tier::text AS metric, min(a.amount) AS low, avg(a.amount) AS mean, max(a.amount) AS high
FROM activity_log a JOIN "user" u ON u.user_id = a.user_id
WHERE a.occurred_at BETWEEN '2024-08-12T21:15:03.57Z' AND '2024-11-10T21:15:03.57Z' AND a.action = 'purchase' AND u.tier IN ('bronze','gold','platinum') GROUP BY 1, 2 ORDER BY 1, 2;

-- case: grafana_campaign_variable_query
-- expect: cache
-- ordered: yes
SELECT DISTINCT c.campaign_name AS __text, c.campaign_id AS __value FROM activity_log a JOIN campaign c ON c.campaign_id = a.campaign_id
WHERE a.occurred_at BETWEEN '2025-06-02T07:30:00.004Z' AND '2025-12-02T07:30:00.004Z' AND a.store_no IN ('2','5','9') ORDER BY 1, 2;

-- case: grafana_gauge_quick_visits
-- expect: cache
SELECT 100.0 * sum(CASE WHEN dwell_s <= 120 THEN 1 ELSE 0 END) / nullif(count(dwell_s), 0) AS "under 2 min %", percentile_cont(0.99) WITHIN GROUP (ORDER BY dwell_s) AS p99
FROM activity_log WHERE occurred_at >= to_timestamp(1748736000) AND occurred_at <= to_timestamp(1756684799) AND action ~ '^(view|cart)$';

-- case: grafana_daily_units_delta
-- expect: cache
-- ordered: yes
SELECT "time", units - lag(units) OVER (ORDER BY "time") AS delta
FROM (SELECT date_bin('1 day', occurred_at, TIMESTAMPTZ '2020-01-01 06:00:00+00') AS "time", sum(quantity) AS units FROM activity_log
  WHERE occurred_at BETWEEN '2023-09-14T13:20:45.1Z' AND '2024-03-14T13:20:45.1Z' AND ('3' = 'All' OR chain_id::text = '3') GROUP BY 1) d ORDER BY 1;

-- case: tableau_weekday_by_store
-- expect: cache
SELECT CAST("store"."StoreName" AS TEXT) AS "StoreName", COUNT(DISTINCT "activity_log"."product_id") AS "ctd:product_id:ok", SUM("activity_log"."fee") AS "sum:fee:ok", (1 + CAST(TRUNC(EXTRACT(DOW FROM "activity_log"."day")) AS INTEGER)) AS "wd:day:ok"
FROM "public"."activity_log" "activity_log"
  INNER JOIN "public"."store" "store" ON (("activity_log"."chain_id" = "store"."chain_id") AND ("activity_log"."store_no" = "store"."store_no"))
WHERE (CAST(TRUNC(EXTRACT(YEAR FROM "activity_log"."day")) AS INTEGER) = 2025) GROUP BY 1, 4;

-- case: tableau_week_trunc_contains
-- expect: cache
-- set: TimeZone=America/New_York
SELECT SUM("activity_log"."amount") AS "sum:amount:ok", (DATE_TRUNC( 'DAY', CAST("activity_log"."occurred_at" AS TIMESTAMP) ) + (-EXTRACT(DOW FROM "activity_log"."occurred_at") * INTERVAL '1 DAY')) AS "twk:occurred_at:ok"
FROM "public"."activity_log" "activity_log"
  INNER JOIN "public"."product" "product" ON ("activity_log"."product_id" = "product"."product_id")
WHERE (STRPOS(CAST(LOWER(CAST("product"."product_name" AS TEXT)) AS TEXT), CAST('widget' AS TEXT)) > 0) GROUP BY 2;

-- case: tableau_fixed_lod_first_order_month
-- expect: cache
SELECT DATE_TRUNC( 'MONTH', CAST("t0"."__measure__0" AS TIMESTAMP) ) AS "tmn:First order:ok", SUM("activity_log"."quantity") AS "sum:quantity:ok", CAST(TRUNC(EXTRACT(YEAR FROM "activity_log"."day")) AS INTEGER) AS "yr:day:ok"
FROM "public"."activity_log" "activity_log"
  INNER JOIN (SELECT "activity_log"."user_id" AS "user_id", MIN((CASE WHEN ("activity_log"."action" = 'purchase') THEN "activity_log"."day" ELSE NULL END)) AS "__measure__0" FROM "public"."activity_log" "activity_log" GROUP BY 1) "t0" ON ("activity_log"."user_id" = "t0"."user_id")
GROUP BY 1, 3;

-- case: tableau_grand_total_unit_price
-- expect: cache
SELECT SUM(1) AS "cnt:activity_log:ok", (CASE WHEN SUM("activity_log"."quantity") = 0 THEN NULL ELSE CAST(SUM("activity_log"."amount") AS DOUBLE PRECISION) / SUM("activity_log"."quantity") END) AS "usr:Unit price:ok"
FROM "public"."activity_log" "activity_log"
  LEFT JOIN "public"."campaign" "campaign" ON ("activity_log"."campaign_id" = "campaign"."campaign_id")
WHERE (("activity_log"."action" = 'purchase') AND ((CAST("campaign"."channel" AS TEXT) IN ('Search', 'email')) OR ("campaign"."channel" IS NULL))) HAVING (COUNT(1) > 0);

-- case: tableau_top_cities_by_tier
-- expect: cache
SELECT AVG("activity_log"."dwell_s") AS "avg:dwell_s:ok", CAST("city"."city_name" AS TEXT) AS "city_name", CAST("user"."tier" AS TEXT) AS "tier"
FROM "public"."activity_log" "activity_log"
  INNER JOIN "public"."user" "user" ON ("activity_log"."user_id" = "user"."user_id")
  INNER JOIN "public"."city" "city" ON ("user"."city_id" = "city"."city_id")
  INNER JOIN (SELECT CAST("city"."city_name" AS TEXT) AS "city_name", COUNT("activity_log"."fee") AS "$__alias__0" FROM "public"."activity_log" "activity_log" INNER JOIN "public"."user" "user" ON ("activity_log"."user_id" = "user"."user_id") INNER JOIN "public"."city" "city" ON ("user"."city_id" = "city"."city_id") GROUP BY 1 ORDER BY 2 DESC NULLS LAST, 1 ASC NULLS FIRST LIMIT 15) "t0" ON (CAST("city"."city_name" AS TEXT) = "t0"."city_name")
WHERE (("activity_log"."day" >= (DATE '2024-07-01')) AND ("activity_log"."day" <= (DATE '2025-06-30'))) GROUP BY 2, 3;

-- case: tableau_custom_sql_grouped_members
-- expect: cache
-- ordered: yes
SELECT (CASE WHEN (CAST("Custom SQL Query"."country_code" AS TEXT) IN ('AT', 'DE')) THEN 'DACH' WHEN (CAST("Custom SQL Query"."country_code" AS TEXT) IN ('US', 'br')) THEN 'Americas' ELSE 'Other' END) AS "Country (group)", TO_CHAR("Custom SQL Query"."local_time", 'FMMonth') AS "Month name"
FROM (select l.local_time, l.amount, l.action, n.country_code from activity_log l join store s using (chain_id, store_no) join city c using (city_id) join country n using (country_id)) "Custom SQL Query"
WHERE ("Custom SQL Query"."action" = 'refund') GROUP BY 1, 2 HAVING (SUM("Custom SQL Query"."amount") <= -999.99999999999) ORDER BY 1 ASC NULLS FIRST, 2 ASC NULLS FIRST;

-- case: powerbi_card_every_column
-- expect: cache
select sum("rows"."fee") as "a0", max("rows"."local_time") as "a1", count(1) as "a2"
from (select "_"."fee", "_"."local_time"
  from (select "activity_id", "user_id", "product_id", "campaign_id", "chain_id", "store_no", "action", "quantity", "amount", "fee", "dwell_s", "occurred_at", "local_time", "day", "note" from "public"."activity_log" "$Table") "_"
  where "_"."action" = 'purchase' and ("_"."local_time" < timestamp '2025-04-01 00:00:00' and "_"."local_time" >= timestamp '2024-04-01 00:00:00')) "rows";

-- case: powerbi_matrix_channel_by_tier
-- expect: cache
-- ordered: yes
select "_"."channel", "_"."tier", "_"."a0", "_"."a1"
from (select "rows"."channel" as "channel", "rows"."tier" as "tier", sum(cast("rows"."quantity" as decimal)) as "a0", count("rows"."quantity") as "a1"
  from (select "$Outer"."quantity", "$Outer"."channel", "$Inner"."tier"
    from (select "$Outer"."quantity", "$Outer"."user_id" as "t1_0", "$Inner"."channel"
      from (select "_"."campaign_id" as "t0_0", "_"."user_id", "_"."quantity" from "public"."activity_log" "_" where "_"."chain_id" in (1, 2)) "$Outer"
      left outer join "public"."campaign" "$Inner" on ("$Outer"."t0_0" = "$Inner"."campaign_id" or "$Outer"."t0_0" is null and "$Inner"."campaign_id" is null)) "$Outer"
    left outer join "public"."user" "$Inner" on ("$Outer"."t1_0" = "$Inner"."user_id")) "rows"
  group by "channel", "tier") "_"
where not "_"."a0" is null or not "_"."a1" is null order by "_"."channel", "_"."tier" limit 1000001;

-- case: powerbi_top_n_literal_list_trend
-- expect: cache
-- ordered: yes
select "_"."product_name", "_"."t0_0" as "year", "_"."a0"
from (select "rows"."product_name" as "product_name", "rows"."t0_0" as "t0_0", max("rows"."amount") as "a0"
  from (select "_"."product_name", "_"."amount", extract(year from "_"."day") as "t0_0" from "public"."purchases" "_" where "_"."product_name" in ('Widget 12', 'gadget 40', 'Éclair 77', 'Thing 101', 'Widget 150', 'gadget 8', 'Thing 33', 'Éclair 163')) "rows"
  group by "product_name", "t0_0") "_"
where not "_"."a0" is null order by "_"."product_name", "_"."t0_0" limit 1000001;

-- case: powerbi_supplier_buyers_measure_filter
-- expect: cache
-- ordered: yes
select "_"."supplier_name", "_"."a0"
from (select "rows"."supplier_name" as "supplier_name", count(distinct("rows"."user_id")) + max(case when "rows"."user_id" is null then 1 else 0 end) as "a0"
  from (select "$Outer"."user_id", "$Inner"."supplier_name"
    from (select "_"."user_id", "_"."product_id" from "public"."activity_log" "_" where "_"."day" >= date '2025-09-01' and "_"."action" <> 'view') "$Outer"
    left outer join "public"."item" "$Inner" on ("$Outer"."product_id" = "$Inner"."item_id")) "rows"
  group by "supplier_name") "_"
where "_"."a0" > 5 order by "_"."a0" desc, "_"."supplier_name" limit 1001;

-- case: looker_date_by_category_relative_bound
-- expect: cache
-- ordered: yes
/* Looker Query Context '{"user_id":58,"history_slug":"c71a9e","instance_slug":"3fd210"}' */
SELECT (DATE(activity_log."occurred_at" AT TIME ZONE 'Europe/Paris')) AS "activity_log.occurred_date", category."category_name" AS "category.category_name", COALESCE(SUM(CAST(activity_log."quantity" AS DOUBLE PRECISION)), 0) AS "activity_log.total_quantity"
FROM "public"."activity_log" AS activity_log
LEFT JOIN "public"."product" AS product ON (activity_log."product_id") = (product."product_id")
LEFT JOIN "public"."category" AS category ON (product."category_id") = (category."category_id")
WHERE ((( activity_log."occurred_at" ) >= ((SELECT (TIMESTAMP '2025-11-15' + (-59 || ' day')::INTERVAL) AT TIME ZONE 'Europe/Paris')) AND ( activity_log."occurred_at" ) < ((SELECT ((TIMESTAMP '2025-11-15' + (-59 || ' day')::INTERVAL) + (60 || ' day')::INTERVAL) AT TIME ZONE 'Europe/Paris'))))
GROUP BY 1, 2 ORDER BY 1 DESC, 2 FETCH NEXT 500 ROWS ONLY;

-- case: looker_pivot_rank_stack
-- expect: cache
-- ordered: yes
SELECT * FROM (SELECT *, DENSE_RANK() OVER (ORDER BY z___min_rank) AS z___pivot_row_rank, RANK() OVER (PARTITION BY z__pivot_col_rank ORDER BY z___min_rank) AS z__pivot_col_ordering
FROM (SELECT *, MIN(z___rank) OVER (PARTITION BY "store.name") AS z___min_rank
FROM (SELECT *, RANK() OVER (ORDER BY CASE WHEN z__pivot_col_rank = 1 THEN 0 ELSE 1 END, "activity_log.total_fee" DESC, z__pivot_col_rank, "store.name") AS z___rank
FROM (SELECT *, DENSE_RANK() OVER (ORDER BY "activity_log.day_year" NULLS LAST) AS z__pivot_col_rank
FROM (SELECT (EXTRACT(YEAR FROM activity_log."day")::integer) AS "activity_log.day_year", store."StoreName" AS "store.name", COALESCE(SUM(activity_log."fee"), 0) AS "activity_log.total_fee"
  FROM "public"."activity_log" AS activity_log LEFT JOIN "public"."store" AS store ON (activity_log."chain_id") = (store."chain_id") AND (activity_log."store_no") = (store."store_no")
  WHERE (activity_log."action") = 'purchase' GROUP BY 1, 2) ww) bb WHERE z__pivot_col_rank <= 16384) aa) xx) zz
WHERE z___pivot_row_rank <= 500 OR z__pivot_col_ordering = 1 ORDER BY z___pivot_row_rank, z__pivot_col_rank;

-- case: looker_referrer_role_filtered_measures
-- expect: cache
-- ordered: yes
SELECT referrer."tier" AS "referrer.tier", (CASE WHEN buyer."signup_date" >= DATE '2022-01-01' THEN 'Yes' ELSE 'No' END) AS "buyer.is_recent",
  COALESCE(SUM(CASE WHEN (activity_log."action" = 'purchase') THEN activity_log."amount" ELSE NULL END), 0) AS "activity_log.gross", AVG(CASE WHEN (activity_log."action" = 'view') THEN activity_log."dwell_s" ELSE NULL END) AS "activity_log.average_view_time", COUNT(DISTINCT referrer."user_id") AS "referrer.count"
FROM "public"."activity_log" AS activity_log
LEFT JOIN "public"."user" AS buyer ON (activity_log."user_id") = (buyer."user_id")
LEFT JOIN "public"."user" AS referrer ON (buyer."referrer_id") = (referrer."user_id")
WHERE (NOT COALESCE(buyer."is_business", FALSE)) GROUP BY 1, 2 ORDER BY 3 DESC, 1, 2 FETCH NEXT 500 ROWS ONLY;

-- case: looker_derived_product_facts_tiers
-- expect: cache
-- ordered: yes
WITH product_facts AS (SELECT product_id, SUM(quantity) AS net_units, MAX(occurred_at) AS last_sold_at, COUNT(*) FILTER (WHERE action = 'refund') AS refunds FROM activity_log WHERE action IN ('purchase', 'refund') GROUP BY 1)
SELECT CASE WHEN product."weight_kg" < 100 THEN 'Below 100' WHEN product."weight_kg" >= 100 AND product."weight_kg" < 300 THEN '100 to 299' WHEN product."weight_kg" >= 300 THEN '300 or Above' ELSE 'Undefined' END AS "product.weight_tier", COUNT(*) AS "product.count", COALESCE(SUM(product_facts.net_units), 0) AS "product_facts.total_net_units", AVG(product_facts.refunds) AS "product_facts.average_refunds", (TO_CHAR(MAX(product_facts.last_sold_at) AT TIME ZONE 'America/Toronto', 'YYYY-MM-DD HH24:MI:SS')) AS "product_facts.last_sold_time"
FROM "public"."product" AS product LEFT JOIN product_facts ON (product."product_id") = product_facts.product_id GROUP BY 1 ORDER BY 1 FETCH NEXT 500 ROWS ONLY;

-- case: lightdash_median_rank_by_channel
-- expect: cache
-- ordered: yes
WITH metrics AS (SELECT "campaign".channel AS "campaign_channel", DATE_TRUNC('YEAR', "activity_log".local_time) AS "activity_log_local_time_year", PERCENTILE_CONT(0.5) WITHIN GROUP (ORDER BY "activity_log".fee) AS "activity_log_median_fee", COUNT("activity_log".activity_id) AS "activity_log_events"
  FROM "shop"."public"."activity_log" AS "activity_log" LEFT OUTER JOIN "shop"."public"."campaign" AS "campaign" ON ("activity_log".campaign_id) = ("campaign".campaign_id) WHERE ((("activity_log".action) IN ('refund'))) GROUP BY 1,2)
SELECT *, RANK() OVER (PARTITION BY "activity_log_local_time_year" ORDER BY "activity_log_events" DESC) AS "rank_in_year" FROM metrics ORDER BY "activity_log_local_time_year" DESC, "campaign_channel" LIMIT 500;

-- case: lightdash_fanout_key_cte
-- expect: cache
-- ordered: yes
WITH cte_keys_product AS (SELECT DISTINCT "activity_log".chain_id AS "activity_log_chain_id", "product".product_id AS "pk_product_id" FROM "shop"."public"."activity_log" AS "activity_log" LEFT OUTER JOIN "shop"."public"."product" AS "product" ON ("activity_log".product_id) = ("product".product_id) WHERE (("activity_log".day) >= ('2025-10-01'))),
cte_metrics_product AS (SELECT k."activity_log_chain_id", AVG("product".list_price) AS "product_average_price" FROM cte_keys_product k LEFT JOIN "shop"."public"."product" AS "product" ON k."pk_product_id" = "product".product_id GROUP BY 1),
cte_unaffected AS (SELECT "activity_log".chain_id AS "activity_log_chain_id", SUM("activity_log".quantity) AS "activity_log_units" FROM "shop"."public"."activity_log" AS "activity_log" WHERE (("activity_log".day) >= ('2025-10-01')) GROUP BY 1)
SELECT cte_unaffected.*, cte_metrics_product."product_average_price" FROM cte_unaffected
INNER JOIN cte_metrics_product ON (cte_unaffected."activity_log_chain_id" = cte_metrics_product."activity_log_chain_id" OR (cte_unaffected."activity_log_chain_id" IS NULL AND cte_metrics_product."activity_log_chain_id" IS NULL))
ORDER BY "activity_log_units" DESC, 1 LIMIT 500;

-- case: dbt_accepted_values_test
-- expect: cache
/* {"app": "dbt", "dbt_version": "1.9.4", "profile_name": "shop", "target_name": "prod", "node_id": "test.shop.accepted_values_activity_log_action"} */
select count(*) as failures, count(*) != 0 as should_warn, count(*) != 0 as should_error
from (with source as (select * from "shop"."public"."activity_log"), all_values as (select action as value_field, count(*) as n_records from source group by action)
  select * from all_values where value_field not in ('view', 'cart', 'purchase')) dbt_internal_test;

-- case: redash_monthly_funnel_rates
-- expect: cache
-- ordered: yes
/* Username: ops@example.com, query_id: 214, Queue: queries, Job ID: 5d1c7e02 */
select to_char(day, 'YYYY-MM') as month, count(*) filter (where action = 'view') as views, count(*) filter (where action = 'cart') as carts, round(count(*) filter (where action = 'purchase')::numeric / nullif(count(*) filter (where action = 'view'), 0), 4) as conversion
from activity_log where day > current_date - interval '15 years' and campaign_id is null group by month order by month desc LIMIT 1000;

-- case: dbeaver_grouping_panel
-- expect: cache
-- ordered: yes
SELECT quantity, COUNT(*) AS "count" FROM (SELECT al.* FROM public.activity_log AS al WHERE al.dwell_s IS NULL) src GROUP BY quantity HAVING COUNT(*) > 1 ORDER BY "count" DESC, quantity;

-- case: django_aggregate_over_annotation
-- expect: cache
-- set: TimeZone=UTC
SELECT AVG("spend"), MAX("orders"), COUNT(*) FROM (SELECT "activity_log"."user_id" AS "user_id", SUM("activity_log"."amount") AS "spend", COUNT("activity_log"."activity_id") AS "orders" FROM "activity_log"
WHERE ("activity_log"."action" = 'purchase' AND "activity_log"."day" BETWEEN '2023-01-01'::date AND '2023-12-31'::date) GROUP BY 1) subquery;

-- case: django_iendswith_extract_hour
-- expect: cache
-- ordered: yes
-- set: TimeZone=UTC
SELECT EXTRACT(HOUR FROM "activity_log"."occurred_at" AT TIME ZONE 'America/Mexico_City') AS "hour", COUNT(DISTINCT "activity_log"."user_id") AS "visitors", SUM(("activity_log"."amount" - "activity_log"."fee")) FILTER (WHERE "activity_log"."quantity" > 0) AS "net"
FROM "activity_log" INNER JOIN "user" ON ("activity_log"."user_id" = "user"."user_id")
WHERE (UPPER("user"."email"::text) LIKE UPPER('%@example.org') AND NOT ("activity_log"."campaign_id" = 3 AND "activity_log"."campaign_id" IS NOT NULL)) GROUP BY 1 ORDER BY 1 ASC;

-- case: django_top_customers_annotation
-- expect: cache
-- ordered: yes
SELECT "user"."user_id", "user"."user_name", "user"."tier", "user"."signup_date", "user"."email", "user"."external_id", MAX("activity_log"."occurred_at") AS "last_seen", COUNT("activity_log"."activity_id") FILTER (WHERE "activity_log"."action" = 'refund') AS "refunds"
FROM "user" LEFT OUTER JOIN "activity_log" ON ("user"."user_id" = "activity_log"."user_id") WHERE "user"."is_business"
GROUP BY "user"."user_id" HAVING COUNT("activity_log"."activity_id") FILTER (WHERE ("activity_log"."action" = 'refund')) >= 1 ORDER BY 8 DESC, "user"."user_id" ASC LIMIT 50;

-- case: sqlalchemy_bound_trunc_unit_division
-- expect: cache
-- ordered: yes
-- params: ["week", "purchase", "refund", "2024-06-01", "52"]
SELECT date_trunc($1::VARCHAR, activity_log.local_time) AS bucket, sum(activity_log.quantity) / CAST(count(activity_log.activity_id) AS NUMERIC) AS units_per_event FROM activity_log
WHERE activity_log.action IN ($2::VARCHAR, $3::VARCHAR) AND activity_log.day >= $4::DATE GROUP BY bucket ORDER BY bucket LIMIT $5::INTEGER;

-- case: sqlalchemy_count_products_with_any
-- expect: cache
-- params: ["refund", "-1900.00", "2025-01-01T00:00:00Z", "100.00"]
SELECT count(*) AS count_1 FROM (SELECT product.product_id AS product_product_id, product.product_name AS product_product_name, product.sku AS product_sku FROM product
WHERE (EXISTS (SELECT 1 FROM activity_log WHERE product.product_id = activity_log.product_id AND activity_log.action = $1::VARCHAR AND activity_log.amount < $2::NUMERIC(12, 2) AND activity_log.occurred_at >= $3::TIMESTAMP WITH TIME ZONE)) AND product.list_price >= $4::NUMERIC(10, 2)) AS anon_1;

-- case: asyncpg_any_array_filters
-- expect: cache
-- ordered: yes
-- params: ["{2,4,5}", "{cart,purchase}", "2024-01-01", "2024-07-01"]
SELECT p.category_id, a.action, count(*) AS events, avg(a.amount)::float8 AS avg_amount FROM activity_log a JOIN product p ON p.product_id = a.product_id
WHERE p.category_id = ANY($1::int[]) AND a.action = ANY($2::text[]) AND a.day >= $3 AND a.day < $4 GROUP BY 1, 2 ORDER BY 1, 2;

-- case: pgx_keyset_page_of_totals
-- expect: cache
-- ordered: yes
-- params: [null, "2025-01-01T00:00:00Z", "1", "7", "15"]
/* name: ListStoreTotals :many */
SELECT a.chain_id, a.store_no, COUNT(*)::bigint AS orders, COALESCE(SUM(a.quantity), 0)::bigint AS units, MAX(a.occurred_at)::timestamptz AS last_order_at FROM activity_log a
WHERE a.action = 'purchase' AND ($1::int IS NULL OR a.campaign_id = $1) AND a.occurred_at >= $2 AND (a.chain_id, a.store_no) > ($3::smallint, $4::int) GROUP BY a.chain_id, a.store_no ORDER BY a.chain_id, a.store_no LIMIT $5;

-- case: nodepg_json_series_per_country
-- expect: cache
-- ordered: yes
-- params: ["purchase", "2025-01-01"]
SELECT t.country_code, json_object_agg(t.quarter, t.units ORDER BY t.quarter) AS series
FROM (SELECT co.country_code, to_char(a.day, 'YYYY-"Q"Q') AS quarter, sum(a.quantity)::int AS units FROM activity_log a JOIN "user" u ON u.user_id = a.user_id JOIN city ci ON ci.city_id = u.city_id JOIN country co ON co.country_id = ci.country_id WHERE a.action = $1 AND a.day >= $2 GROUP BY 1, 2) t
GROUP BY t.country_code ORDER BY t.country_code;

-- case: psycopg_profile_key_and_tag
-- expect: cache
-- ordered: yes
-- params: ["seats", "new", "250"]
SELECT u.profile->>'plan' AS plan, u.tier, count(*) AS carts, round(avg(a.amount), 2) AS avg_cart FROM activity_log a JOIN "user" u USING (user_id) JOIN product p USING (product_id)
WHERE a.action = 'cart' AND u.profile ? $1 AND $2 = ANY(p.tags) AND p.list_price <= $3 GROUP BY 1, 2 ORDER BY 1, 2;

-- case: npgsql_efcore_navigation_top_campaigns
-- expect: cache
-- ordered: yes
-- params: ["2024-09-01", "2025-03-01", "10"]
SELECT c.campaign_name AS "Name", count(*) FILTER (WHERE a.amount >= 1000.0)::int AS "Large", COALESCE(sum(COALESCE(a.fee, 0.0)), 0.0) AS "Fees", avg(a.quantity::double precision) AS "Units"
FROM activity_log AS a LEFT JOIN campaign AS c ON a.campaign_id = c.campaign_id WHERE a.day >= $1 AND a.day < $2 AND (c.channel <> 'email' OR c.channel IS NULL)
GROUP BY c.campaign_name ORDER BY COALESCE(sum(COALESCE(a.fee, 0.0)), 0.0) DESC, c.campaign_name LIMIT $3;

-- case: analyst_top_three_per_category
-- expect: cache
-- ordered: yes
with ranked as (select category_name, product_name, sum(amount) as revenue, row_number() over (partition by category_name order by sum(amount) desc, product_name) as rn from purchases where day >= '2025-01-01' group by 1, 2)
select category_name, rn, product_name, revenue from ranked where rn <= 3 order by category_name, rn;

-- case: analyst_rfm_segments
-- expect: cache
-- ordered: yes
with base as (select user_id, date '2026-01-01' - max(day) as recency, count(*) as frequency, sum(amount) as monetary from activity_log where action = 'purchase' group by user_id),
scored as (select *, ntile(4) over (order by recency desc, user_id) as r, ntile(4) over (order by frequency, user_id) as f, ntile(4) over (order by monetary, user_id) as m from base)
select r, f, m, count(*) as customers, round(avg(monetary), 2) as avg_spend from scored group by r, f, m order by r, f, m;

-- case: analyst_year_over_year_self_join
-- expect: cache
-- ordered: yes
with monthly as (select chain_id, date_trunc('month', day)::date as month, sum(amount) as net from activity_log where action in ('purchase', 'refund') group by 1, 2)
select cur.chain_id, cur.month, cur.net, prev.net as last_year, round(100 * (cur.net - prev.net) / nullif(prev.net, 0), 1) as yoy_pct
from monthly cur left join monthly prev on prev.chain_id = cur.chain_id and prev.month = cur.month - interval '1 year' order by 1, 2;

-- case: analyst_calendar_fill_gaps
-- expect: cache
-- ordered: yes
select d::date as day, coalesce(r.refunds, 0) as refunds, coalesce(r.refunded, 0) as refunded
from generate_series(date '2025-04-01', date '2025-06-30', interval '1 day') d
left join (select a.day, count(*) as refunds, -sum(a.amount) as refunded from activity_log a join campaign c using (campaign_id) where a.action = 'refund' and c.channel = 'social' and a.day between '2025-04-01' and '2025-06-30' group by 1) r on r.day = d::date order by 1;

-- case: analyst_cube_supplier_weekend
-- expect: cache
-- ordered: yes
select i.supplier_name, extract(isodow from a.day) in (6, 7) as weekend, grouping(i.supplier_name) as all_suppliers, sum(a.quantity) as units, round(avg(a.amount), 2) as avg_order
from activity_log a join product p using (product_id) join item i on i.item_id = p.product_id
where a.action = 'purchase' group by cube (i.supplier_name, extract(isodow from a.day) in (6, 7)) order by 3, 1, 2;

-- case: analyst_refund_rate_by_rating
-- expect: cache
-- ordered: yes
with rating as (select product_id, round(avg(stars)) as stars from review group by 1)
select coalesce(r.stars::text, 'unrated') as stars, count(distinct a.product_id) as products, round(100.0 * count(*) filter (where a.action = 'refund') / nullif(count(*) filter (where a.action = 'purchase'), 0), 2) as refund_pct
from activity_log a left join rating r using (product_id) where a.day >= '2024-01-01' group by 1 order by 1;

-- case: analyst_home_versus_abroad
-- expect: cache
-- ordered: yes
select co.country_name, case when home.city_id = shop.city_id then 'same city' when home.country_id = shop.country_id then 'domestic' else 'abroad' end as reach, sum(a.amount) as revenue,
  round(100 * sum(a.amount) / sum(sum(a.amount)) over (partition by co.country_name), 1) as pct_of_country
from activity_log a join "user" u on u.user_id = a.user_id join city home on home.city_id = u.city_id join country co on co.country_id = home.country_id
join store s on s.chain_id = a.chain_id and s.store_no = a.store_no join city shop on shop.city_id = s.city_id
where a.action = 'purchase' group by 1, 2 order by 1, 2;

-- case: analyst_last_touch_channel
-- expect: cache
-- ordered: yes
with last_touch as (select distinct on (user_id) user_id, campaign_id, amount from activity_log where action = 'purchase' and day < '2025-07-01' order by user_id, occurred_at desc, activity_id desc)
select coalesce(c.channel, 'direct') as channel, count(*) as customers, percentile_disc(0.5) within group (order by l.amount) as median_last_order
from last_touch l left join campaign c using (campaign_id) group by 1 order by 2 desc, 1;

-- case: analyst_above_average_non_reviewers
-- expect: cache
-- ordered: yes
select u.tier, count(*) as big_orders, sum(a.amount) as revenue from activity_log a join "user" u using (user_id)
where a.action = 'purchase' and a.amount > 1.5 * (select avg(amount) from activity_log where action = 'purchase')
  and not exists (select 1 from review r where r.user_id = a.user_id) group by 1 order by 1;

-- case: analyst_profit_and_loss_union
-- expect: cache
-- ordered: yes
select 1 as line_no, 'Gross sales' as line, extract(year from day)::int as year, sum(amount) as total from purchases group by 3
union all select 2, 'Refunds', extract(year from day)::int, sum(amount) from activity_log where action = 'refund' group by 3
union all select 3, 'Fees', extract(year from day)::int, -sum(fee) from activity_log where fee is not null group by 3
order by year, line_no;

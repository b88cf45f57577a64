-- case: metabase_distinct_products_scalar
-- expect: cache
/* Metabase:: userID: 12 queryType: MBQL queryHash: 9be104c2f7 */
SELECT count(distinct "public"."activity_log"."product_id") AS "count" FROM "public"."activity_log" WHERE ("public"."activity_log"."action" = 'refund') AND ("public"."activity_log"."amount" BETWEEN -500 AND -495);

-- case: metabase_hourly_over_fall_back
-- expect: cache
-- ordered: yes
-- set: TimeZone=Europe/London
SELECT DATE_TRUNC('hour', "public"."activity_log"."occurred_at") AS "occurred_at", SUM("public"."activity_log"."quantity") AS "sum" FROM "public"."activity_log"
WHERE ("public"."activity_log"."occurred_at" >= timestamp with time zone '2024-10-26 00:00:00.000+01:00') AND ("public"."activity_log"."occurred_at" < timestamp with time zone '2024-10-29 00:00:00.000Z')
GROUP BY DATE_TRUNC('hour', "public"."activity_log"."occurred_at") ORDER BY DATE_TRUNC('hour', "public"."activity_log"."occurred_at") ASC;

-- case: metabase_binned_amount
-- expect: cache
-- ordered: yes
SELECT FLOOR(("public"."purchases"."amount" / 250.0)) * 250.0 AS "amount", COUNT(*) AS "count" FROM "public"."purchases"
GROUP BY FLOOR(("public"."purchases"."amount" / 250.0)) * 250.0 ORDER BY FLOOR(("public"."purchases"."amount" / 250.0)) * 250.0 ASC;

-- case: metabase_contains_filter_bound
-- expect: cache
-- ordered: yes
-- params: ["%gadget%"]
SELECT "product__via__product_id"."sku" AS "product__via__product_id__sku", AVG("public"."activity_log"."amount") AS "avg"
FROM "public"."activity_log" LEFT JOIN "public"."product" AS "product__via__product_id" ON "public"."activity_log"."product_id" = "product__via__product_id"."product_id"
WHERE (LOWER("product__via__product_id"."product_name") LIKE $1) AND (("public"."activity_log"."note" IS NULL) OR ("public"."activity_log"."note" = ''))
GROUP BY "product__via__product_id"."sku" ORDER BY "product__via__product_id"."sku" ASC;

-- case: metabase_average_of_daily_counts
-- expect: cache
-- ordered: yes
-- set: TimeZone=America/Sao_Paulo
SELECT CAST(extract(quarter from "source"."occurred_at") AS integer) AS "occurred_at", AVG("source"."count") AS "avg", MAX("source"."count") AS "max"
FROM (SELECT CAST("public"."activity_log"."occurred_at" AS date) AS "occurred_at", COUNT(*) AS "count" FROM "public"."activity_log" WHERE "public"."activity_log"."action" = 'cart' GROUP BY CAST("public"."activity_log"."occurred_at" AS date) ORDER BY CAST("public"."activity_log"."occurred_at" AS date) ASC) AS "source"
GROUP BY CAST(extract(quarter from "source"."occurred_at") AS integer) ORDER BY CAST(extract(quarter from "source"."occurred_at") AS integer) ASC;

-- case: metabase_custom_discount_column
-- expect: cache
-- ordered: yes
SELECT "source"."Price level" AS "Price level", COUNT(*) AS "count", SUM("source"."List value") AS "sum"
FROM (SELECT "public"."activity_log"."action" AS "action", "public"."activity_log"."quantity" * "Product"."list_price" AS "List value", CASE WHEN "public"."activity_log"."amount" < ("public"."activity_log"."quantity" * "Product"."list_price") THEN 'Discounted' ELSE 'Full price' END AS "Price level" FROM "public"."activity_log" LEFT JOIN "public"."product" AS "Product" ON "public"."activity_log"."product_id" = "Product"."product_id") AS "source"
WHERE "source"."action" = 'purchase' GROUP BY "source"."Price level" ORDER BY "source"."Price level" ASC;

-- case: metabase_stddev_by_signup_year
-- expect: cache
-- ordered: yes
SELECT CAST(DATE_TRUNC('year', "user__via__user_id"."signup_date") AS date) AS "user__via__user_id__signup_date", STDDEV_POP("public"."activity_log"."amount") AS "stddev", SUM(CASE WHEN "public"."activity_log"."campaign_id" IS NOT NULL THEN "public"."activity_log"."fee" ELSE 0.0 END) AS "Campaign fees"
FROM "public"."activity_log" LEFT JOIN "public"."user" AS "user__via__user_id" ON "public"."activity_log"."user_id" = "user__via__user_id"."user_id"
GROUP BY CAST(DATE_TRUNC('year', "user__via__user_id"."signup_date") AS date) ORDER BY CAST(DATE_TRUNC('year', "user__via__user_id"."signup_date") AS date) ASC;

-- case: superset_table_having_metric
-- expect: cache
-- ordered: yes
SELECT product_name AS product_name, sum(quantity) AS "SUM(quantity)", SUM(amount) / NULLIF(SUM(quantity), 0) AS "Unit price" FROM public.purchases
WHERE day >= TO_DATE('2024-04-01', 'YYYY-MM-DD') AND day < TO_DATE('2024-10-01', 'YYYY-MM-DD') AND (category_name NOT IN ('Food ', 'garden_tools')) GROUP BY product_name HAVING (COUNT(*) > 20) ORDER BY "SUM(quantity)" DESC, 1 LIMIT 100;

-- case: superset_week_ending_saturday
-- expect: cache
-- ordered: yes
SELECT DATE_TRUNC('week', local_time + INTERVAL '1 day') + INTERVAL '5 days' AS local_time, chain_id AS chain_id, sum(fee) AS "SUM(fee)" FROM public.activity_log
WHERE local_time >= TO_TIMESTAMP('2025-02-01 00:00:00.000000', 'YYYY-MM-DD HH24:MI:SS.US') AND local_time < TO_TIMESTAMP('2025-08-01 00:00:00.000000', 'YYYY-MM-DD HH24:MI:SS.US')
GROUP BY DATE_TRUNC('week', local_time + INTERVAL '1 day') + INTERVAL '5 days', chain_id ORDER BY "SUM(fee)" DESC, 1, 2 LIMIT 10000;

-- case: superset_virtual_store_dataset
-- expect: cache
-- ordered: yes
-- set: search_path=public
SELECT "StoreName" AS "StoreName", supplier_name AS supplier_name, COUNT(*) AS count, max(amount) AS "MAX(amount)"
FROM (SELECT a.*, s."StoreName", ci.population, i.supplier_name FROM activity_log a JOIN store s ON s.chain_id = a.chain_id AND s.store_no = a.store_no JOIN city ci ON ci.city_id = s.city_id
  JOIN product p ON p.product_id = a.product_id JOIN item i ON i.item_id = p.product_id) AS virtual_table
WHERE population > 2000000 AND action IN ('cart', 'purchase') GROUP BY "StoreName", supplier_name ORDER BY count DESC, 1, 2 LIMIT 250;

-- case: superset_top_groups_or_filter
-- expect: cache
-- ordered: yes
SELECT DATE_TRUNC('quarter', day) AS day, category_name AS category_name, count(DISTINCT product_name) AS "COUNT_DISTINCT(product_name)" FROM public.purchases
WHERE day >= TO_DATE('2023-07-01', 'YYYY-MM-DD') AND (category_name = 'Électronique' OR category_name = 'Toys & Games' OR category_name = '') AND quantity >= 8
GROUP BY DATE_TRUNC('quarter', day), category_name ORDER BY "COUNT_DISTINCT(product_name)" DESC, 1, 2 LIMIT 10000;

-- case: grafana_hourly_per_tier
-- expect: cache
-- ordered: yes
SELECT floor(extract(epoch from a.occurred_at)/3600)*3600 AS "time", u.tier::text AS metric, avg(a.dwell_s) AS value FROM activity_log a JOIN "user" u ON u.user_id = a.user_id
WHERE a.occurred_at BETWEEN '2025-05-03T09:14:27.512Z' AND '2025-05-10T09:14:27.512Z' AND u.tier IN ('gold','platinum') GROUP BY 1, 2 ORDER BY 1, 2;

-- case: grafana_gap_filled_series
-- expect: cache
-- ordered: yes
SELECT g.t AS "time", coalesce(r.refunds, 0) AS refunds FROM generate_series('2025-03-01T00:00:00Z'::timestamptz, '2025-03-14T20:00:00Z'::timestamptz, '4 hours') AS g(t)
LEFT JOIN (SELECT date_bin('4 hours', occurred_at, TIMESTAMPTZ '2025-03-01 00:00:00+00') AS t, count(*) AS refunds FROM activity_log WHERE occurred_at BETWEEN '2025-03-01T00:00:00Z' AND '2025-03-14T23:59:59Z' AND action = 'refund' GROUP BY 1) r ON r.t = g.t ORDER BY 1;

-- case: grafana_variable_text_value
-- expect: cache
-- ordered: yes
SELECT DISTINCT c.campaign_name || ' (' || coalesce(c.channel, 'n/a') || ')' AS __text, c.campaign_id AS __value FROM activity_log a JOIN campaign c USING (campaign_id)
WHERE a.occurred_at > now() - interval '15 years' AND a.store_no IN ('2','7') ORDER BY 2;

-- case: tableau_weekday_by_business
-- expect: cache
-- set: TimeZone=America/New_York
SELECT "user"."is_business" AS "is_business", COUNT(DISTINCT "activity_log"."product_id") AS "ctd:product_id:ok", (1 + CAST(EXTRACT(DOW FROM "activity_log"."occurred_at") AS INTEGER)) AS "wd:occurred_at:ok"
FROM "public"."activity_log" "activity_log"
  INNER JOIN "public"."user" "user" ON ("activity_log"."user_id" = "user"."user_id")
WHERE (CAST(TRUNC(EXTRACT(YEAR FROM "activity_log"."occurred_at")) AS INTEGER) = 2025) GROUP BY 1, 3;

-- case: tableau_lod_first_purchase
-- expect: cache
SELECT SUM("activity_log"."amount") AS "sum:amount:ok", DATE_TRUNC( 'QUARTER', CAST("t0"."__measure__0" AS TIMESTAMP) ) AS "tqr:First purchase:ok"
FROM "public"."activity_log" "activity_log"
  INNER JOIN (SELECT "activity_log"."user_id" AS "user_id", MIN((CASE WHEN ("activity_log"."action" = 'purchase') THEN "activity_log"."day" ELSE NULL END)) AS "__measure__0" FROM "public"."activity_log" "activity_log" GROUP BY 1) "t0" ON ("activity_log"."user_id" = "t0"."user_id")
GROUP BY 2;

-- case: tableau_group_and_month_year
-- expect: cache
SELECT (CASE WHEN (CAST("purchases"."category_name" AS TEXT) IN ('Books', 'books')) THEN 'Reading' WHEN (CAST("purchases"."category_name" AS TEXT) IN ('Food', 'Food ')) THEN 'Grocery' ELSE 'Other' END) AS "Category (group)", ((CAST(TRUNC(EXTRACT(YEAR FROM "purchases"."day")) AS INTEGER) * 100) + CAST(TRUNC(EXTRACT(MONTH FROM "purchases"."day")) AS INTEGER)) AS "my:day:ok", SUM(CAST("purchases"."quantity" AS BIGINT)) AS "sum:quantity:ok"
FROM "public"."purchases" "purchases" GROUP BY 1, 2;

-- case: tableau_kpi_having_count
-- expect: cache
SELECT SUM(1) AS "cnt:activity_log:ok", SUM(ABS("activity_log"."amount")) AS "TEMP(Calculation_5521)(190344)(0)", COUNT(DISTINCT "activity_log"."user_id") AS "TEMP(Calculation_5521)(88412)(0)"
FROM "public"."activity_log" "activity_log"
  LEFT JOIN "public"."campaign" "campaign" ON ("activity_log"."campaign_id" = "campaign"."campaign_id")
WHERE (("activity_log"."action" = 'refund') AND (NOT ("campaign"."channel" IN ('email', 'Search')) OR ("campaign"."channel" IS NULL)) AND ("activity_log"."day" >= (DATE '2025-04-01'))) HAVING (COUNT(1) > 0);

-- case: powerbi_composite_key_matrix
-- expect: cache
-- ordered: yes
select "_"."StoreName", "_"."action", "_"."a0"
from (select "rows"."StoreName" as "StoreName", "rows"."action" as "action", sum("rows"."fee") as "a0"
  from (select "$Outer"."action", "$Outer"."fee", "$Inner"."StoreName" from (select "_"."chain_id" as "t0_0", "_"."store_no" as "t1_0", "_"."action", "_"."fee" from "public"."activity_log" "_" where "_"."day" >= date '2024-07-01') "$Outer"
    left outer join "public"."store" "$Inner" on ("$Outer"."t0_0" = "$Inner"."chain_id" and "$Outer"."t1_0" = "$Inner"."store_no")) "rows" group by "StoreName", "action") "_"
where not "_"."a0" is null order by "_"."StoreName", "_"."action" limit 1000001;

-- case: powerbi_multi_row_card
-- expect: cache
select count(1) as "a0", min("rows"."day") as "a1", max("rows"."amount") as "a2", sum(cast("rows"."quantity" as decimal)) as "a3"
from (select "_"."day", "_"."amount", "_"."quantity" from (select "day", "amount", "quantity", "product_name" from "public"."purchases" "$Table") "_" where strpos("_"."product_name", 'Widget') = 1 and cast("_"."day" as timestamp) < timestamp '2025-03-01 00:00:00') "rows";

-- case: powerbi_measure_filter
-- expect: cache
-- ordered: yes
select "_"."user_name", "_"."a0"
from (select "rows"."user_name" as "user_name", count("rows"."activity_id") as "a0" from (select "$Outer"."activity_id", "$Inner"."user_name" from (select "_"."activity_id", "_"."user_id" as "t0_0" from "public"."activity_log" "_" where "_"."action" = 'cart') "$Outer" inner join "public"."user" "$Inner" on ("$Outer"."t0_0" = "$Inner"."user_id")) "rows" group by "user_name") "_"
where "_"."a0" > 10 and not "_"."a0" is null order by "_"."a0" desc, "_"."user_name" limit 501;

-- case: looker_fiscal_quarter_tz
-- expect: cache
-- ordered: yes
/* Looker Query Context '{"user_id":8,"history_slug":"c71f02","instance_slug":"77ac09"}' */
SELECT (TO_CHAR(DATE_TRUNC('quarter', (activity_log."occurred_at" AT TIME ZONE 'Pacific/Auckland') + (-1 || ' month')::INTERVAL), 'YYYY-MM')) AS "activity_log.occurred_fiscal_quarter", COALESCE(SUM(CASE WHEN (activity_log."action" = 'purchase') THEN activity_log."amount" ELSE NULL END), 0) AS "activity_log.gross"
FROM "public"."activity_log" AS activity_log
GROUP BY (DATE_TRUNC('quarter', (activity_log."occurred_at" AT TIME ZONE 'Pacific/Auckland') + (-1 || ' month')::INTERVAL)) ORDER BY 1 DESC FETCH NEXT 500 ROWS ONLY;

-- case: looker_referrer_self_join
-- expect: cache
-- ordered: yes
SELECT referrer."tier" AS "referrer.tier", (CASE WHEN referrer."city_id" = buyer."city_id" THEN 'Yes' ELSE 'No' END) AS "referrer.same_city", COUNT(DISTINCT buyer."user_id") AS "buyer.count", COALESCE(SUM(activity_log."amount"), 0) AS "activity_log.total_amount"
FROM "public"."activity_log" AS activity_log
LEFT JOIN "public"."user" AS buyer ON (activity_log."user_id") = (buyer."user_id")
LEFT JOIN "public"."user" AS referrer ON (buyer."referrer_id") = (referrer."user_id")
WHERE (activity_log."action") = 'purchase' GROUP BY 1, 2 ORDER BY 4 DESC, 1, 2 FETCH NEXT 500 ROWS ONLY;

-- case: looker_derived_review_facts
-- expect: cache
-- ordered: yes
WITH review_facts AS (SELECT product_id, AVG(stars) AS avg_stars FROM review GROUP BY 1)
SELECT CASE WHEN review_facts.avg_stars < 2.5 THEN 'Below 2.5' WHEN review_facts.avg_stars >= 2.5 THEN '2.5 or Above' ELSE 'Undefined' END AS "review_facts.rating_tier", COUNT(CASE WHEN (activity_log."action" = 'refund') THEN 1 ELSE NULL END) AS "activity_log.refunds", COUNT(*) AS "activity_log.count"
FROM "public"."activity_log" AS activity_log LEFT JOIN review_facts ON (activity_log."product_id") = review_facts.product_id GROUP BY 1 ORDER BY 1 FETCH NEXT 500 ROWS ONLY;

-- case: lightdash_rank_in_year
-- expect: cache
-- ordered: yes
WITH metrics AS (SELECT DATE_TRUNC('YEAR', "purchases".day) AS "purchases_day_year", "purchases".category_name AS "purchases_category", AVG("purchases".amount) AS "purchases_aov" FROM "shop"."public"."purchases" AS "purchases" WHERE (("purchases".quantity) > (0)) GROUP BY 1,2)
SELECT *, RANK() OVER (PARTITION BY "purchases_day_year" ORDER BY "purchases_aov" DESC) AS "rank" FROM metrics ORDER BY "purchases_day_year" DESC, "purchases_category" LIMIT 500;

-- case: dbt_accepted_values_test
-- expect: cache
select count(*) as failures, count(*) != 0 as should_warn, count(*) != 0 as should_error
from (with all_values as (select action as value_field, count(*) as n_records from "shop"."public"."activity_log" group by action) select * from all_values where value_field not in ('view','cart','purchase')) dbt_internal_test;

-- case: redash_funnel_union
-- expect: cache
-- ordered: yes
select 1 as step, 'Viewed' as name, count(distinct user_id) as value from activity_log where action = 'view' and day between '2025-06-01' and '2025-06-07'
union all select 2, 'Added to cart', count(distinct user_id) from activity_log where action = 'cart' and day between '2025-06-01' and '2025-06-07'
union all select 3, 'Bought', count(distinct user_id) from activity_log where action = 'purchase' and day between '2025-06-01' and '2025-06-07' order by step LIMIT 1000;

-- case: django_iso_week_values
-- expect: cache
-- ordered: yes
-- set: TimeZone=UTC
SELECT EXTRACT(ISOYEAR FROM "activity_log"."occurred_at" AT TIME ZONE 'America/Toronto') AS "year", EXTRACT(WEEK FROM "activity_log"."occurred_at" AT TIME ZONE 'America/Toronto') AS "week", COUNT(DISTINCT "activity_log"."user_id") AS "buyers", AVG("activity_log"."amount") FILTER (WHERE "activity_log"."quantity" > 1) AS "avg_multi"
FROM "activity_log" INNER JOIN "user" ON ("activity_log"."user_id" = "user"."user_id") WHERE ("activity_log"."action" = 'purchase' AND UPPER("user"."email"::text) LIKE UPPER('%@example.org')) GROUP BY 1, 2 ORDER BY 1 ASC, 2 ASC;

-- case: django_annotate_user_last_seen
-- expect: cache
-- ordered: yes
SELECT "user"."user_id", "user"."user_name", "user"."external_id", "user"."profile", MAX("activity_log"."occurred_at") AS "last_seen", COUNT("activity_log"."activity_id") AS "events"
FROM "user" LEFT OUTER JOIN "activity_log" ON ("user"."user_id" = "activity_log"."user_id") WHERE "user"."is_business" GROUP BY "user"."user_id" HAVING COUNT("activity_log"."activity_id") > 5 ORDER BY 5 DESC, "user"."user_id" ASC LIMIT 50;

-- case: sqlalchemy_join_grouped_subquery
-- expect: cache
-- ordered: yes
-- params: ["0", "refund", "2025-01-01", "15"]
SELECT campaign.campaign_id, campaign.campaign_name, coalesce(anon_1.total, $1::INTEGER) AS coalesce_1
FROM campaign LEFT OUTER JOIN (SELECT activity_log.campaign_id AS campaign_id, sum(activity_log.amount) AS total FROM activity_log WHERE activity_log.action = $2::VARCHAR AND activity_log.day >= $3::DATE GROUP BY activity_log.campaign_id) AS anon_1 ON anon_1.campaign_id = campaign.campaign_id
ORDER BY coalesce_1, campaign.campaign_id LIMIT $4::INTEGER;

-- case: asyncpg_bound_grain_any
-- expect: cache
-- ordered: yes
-- params: ["week", "{3,17,42,108,256}", "2024-01-01T00:00:00Z", "2024-07-01T00:00:00Z"]
SELECT date_trunc($1::text, occurred_at) AS bucket, product_id, sum(quantity) AS units FROM activity_log
WHERE product_id = ANY($2::int[]) AND occurred_at >= $3::timestamptz AND occurred_at < $4::timestamptz GROUP BY 1, 2 ORDER BY 1, 2;

-- case: nodepg_json_object_per_chain
-- expect: cache
-- ordered: yes
-- params: ["2025-09-01", "2025-09-30"]
SELECT t.chain_id, jsonb_object_agg(t.action, t.n) AS counts, sum(t.n)::int AS total
FROM (SELECT chain_id, action, count(*) AS n FROM activity_log WHERE day BETWEEN $1 AND $2 GROUP BY chain_id, action) t GROUP BY t.chain_id ORDER BY t.chain_id;

-- case: npgsql_efcore_having_page
-- expect: cache
-- ordered: yes
-- params: ["100.0", "3", "10", "10"]
SELECT a.chain_id AS "ChainId", a.store_no AS "StoreNo", COALESCE(sum(a.quantity), 0)::int AS "Units", avg(a.quantity::double precision) AS "Average"
FROM activity_log AS a INNER JOIN product AS p ON a.product_id = p.product_id WHERE p.list_price > $1 AND a.action = 'purchase' GROUP BY a.chain_id, a.store_no HAVING count(*)::int > $2 ORDER BY COALESCE(sum(a.quantity), 0)::int DESC, a.chain_id, a.store_no LIMIT $3 OFFSET $4;

-- case: analyst_top_three_per_category
-- expect: cache
-- ordered: yes
with ranked as (select category_name, product_name, sum(amount) as revenue, row_number() over (partition by category_name order by sum(amount) desc, product_name) as rn from purchases where day >= '2025-01-01' group by 1, 2)
select * from ranked where rn <= 3 order by category_name, rn;

-- case: analyst_rfm_segments
-- expect: cache
-- ordered: yes
with per_user as (select user_id, date '2026-01-01' - max(day) as recency, count(*) as orders, sum(amount) as spend from activity_log where action = 'purchase' group by 1),
scored as (select *, ntile(4) over (order by recency desc, user_id) as r, ntile(4) over (order by orders, user_id) as f from per_user)
select r, f, count(*) as users, round(avg(spend), 2) as avg_spend from scored group by 1, 2 order by 1, 2;

-- case: analyst_year_over_year_self_join
-- expect: cache
-- ordered: yes
with m as (select date_trunc('month', day)::date as month, sum(amount) as revenue from purchases group by 1)
select cur.month, cur.revenue, prev.revenue as last_year, round(100 * (cur.revenue - prev.revenue) / nullif(prev.revenue, 0), 1) as yoy_pct from m cur left join m prev on prev.month = cur.month - interval '1 year' order by 1;

-- case: analyst_cube_tier_chain
-- expect: cache
-- ordered: yes
select u.tier, a.chain_id, grouping(u.tier, a.chain_id) as level, sum(a.amount) filter (where a.action = 'purchase') as gross, sum(a.amount) filter (where a.action = 'refund') as refunded, count(distinct a.campaign_id) as campaigns
from activity_log a join "user" u using (user_id) where a.day >= '2025-01-01' group by cube (u.tier, a.chain_id) order by 3, 1, 2;

-- case: analyst_best_day_distinct_on
-- expect: cache
-- ordered: yes
select distinct on (co.country_name) co.country_name, a.day, sum(a.amount) as revenue
from activity_log a join store s using (chain_id, store_no) join city ci using (city_id) join country co using (country_id) where a.action = 'purchase' group by co.country_name, a.day order by co.country_name, revenue desc, a.day;

-- case: analyst_buyers_who_never_review
-- expect: cache
-- ordered: yes
select coalesce(u.profile->>'plan', 'none') as plan, count(distinct a.user_id) as buyers, sum(a.amount) as revenue, mode() within group (order by a.quantity) as usual_quantity
from activity_log a join "user" u using (user_id) where a.action = 'purchase' and not exists (select 1 from review r where r.user_id = a.user_id) group by 1 order by 1;

-- case: analyst_new_vs_returning_orders
-- expect: cache
-- ordered: yes
with numbered as (select day, amount, row_number() over (partition by user_id order by occurred_at, activity_id) as order_no from activity_log where action = 'purchase')
select to_char(day, 'YYYY-"Q"Q') as quarter, case when order_no = 1 then 'new' else 'returning' end as kind, count(*) as orders, sum(amount) as revenue from numbered group by 1, 2 order by 1, 2;

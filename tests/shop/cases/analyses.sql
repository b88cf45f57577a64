-- case: analyst_monthly_cohort_retention
-- expect: cache
-- ordered: yes
with first_buy as (select user_id, date_trunc('month', min(day))::date as cohort from activity_log where action = 'purchase' group by 1), active as (select distinct user_id, date_trunc('month', day)::date as month from activity_log where action = 'purchase') select f.cohort, (extract(year from age(a.month, f.cohort)) * 12 + extract(month from age(a.month, f.cohort)))::int as months_since, count(*) as users from first_buy f join active a using (user_id) group by 1, 2 order by 1, 2;

-- case: analyst_signup_cohort_revenue
-- expect: cache
-- ordered: yes
select date_trunc('quarter', u.signup_date)::date as cohort, extract(year from age(a.day, u.signup_date))::int as years_in, count(distinct a.user_id) as users, sum(a.amount) as revenue from activity_log a join "user" u using (user_id) where a.action = 'purchase' group by 1, 2 order by 1, 2;

-- case: analyst_days_between_orders
-- expect: cache
-- ordered: yes
with gaps as (select user_id, day - lag(day) over (partition by user_id order by occurred_at, activity_id) as gap from activity_log where action = 'purchase') select least(gap, 30) as gap, count(*) from gaps where gap is not null group by 1 order by 1;

-- case: analyst_first_touch_channel
-- expect: cache
-- ordered: yes
with firsts as (select distinct on (user_id) user_id, campaign_id from activity_log where campaign_id is not null order by user_id, occurred_at, activity_id) select c.channel, count(*) as users from firsts join campaign c using (campaign_id) group by 1 order by 1;

-- case: analyst_latest_order_per_user
-- expect: cache
-- ordered: yes
select user_id, occurred_at, amount from (select user_id, occurred_at, amount, row_number() over (partition by user_id order by occurred_at desc, activity_id desc) as rn from activity_log where action = 'purchase') t where rn = 1 order by amount desc, user_id limit 20;

-- case: analyst_largest_orders_per_category
-- expect: cache
-- ordered: yes
select * from (select category_name, activity_id, amount, rank() over (partition by category_name order by amount desc) as place from purchases) t where place <= 3 order by 1, 4, 2;

-- case: analyst_sessions_by_gap
-- expect: cache
-- ordered: yes
with steps as (select user_id, day, occurred_at, lag(occurred_at) over (partition by user_id order by occurred_at) as before from activity_log where day >= '2025-07-01') select date_trunc('week', day)::date as week, sum(case when before is null or occurred_at - before > interval '30 minutes' then 1 else 0 end) as sessions from steps group by 1 order by 1;

-- case: analyst_next_action_matrix
-- expect: cache
-- ordered: yes
select action, next_action, count(*) from (select action, lead(action) over (partition by user_id order by occurred_at, activity_id) as next_action from activity_log where day >= '2025-01-01') t group by 1, 2 order by 1, 2;

-- case: analyst_ordered_funnel
-- expect: cache
with s as (select user_id, min(occurred_at) filter (where action = 'view') as viewed, min(occurred_at) filter (where action = 'cart') as carted, min(occurred_at) filter (where action = 'purchase') as bought from activity_log where day >= '2025-10-01' group by 1) select count(viewed) as viewed, count(*) filter (where carted > viewed) as carted, count(*) filter (where carted > viewed and bought > carted and bought < viewed + interval '7 days') as bought from s;

-- case: analyst_week_one_retention
-- expect: cache
-- ordered: yes
with weekly as (select distinct user_id, date_trunc('week', occurred_at) as week from activity_log where occurred_at >= '2025-01-01') select a.week, count(*) as active, count(b.user_id) as retained, round(100.0 * count(b.user_id) / count(*), 1) as pct from weekly a left join weekly b on b.user_id = a.user_id and b.week = a.week + interval '1 week' group by 1 order by 1;

-- case: analyst_monthly_churn
-- expect: cache
-- ordered: yes
with m as (select user_id, date_trunc('month', day)::date as month from activity_log where action = 'purchase' group by 1, 2) select prev.month, count(*) filter (where cur.user_id is null) as churned from m prev left join m cur on cur.user_id = prev.user_id and cur.month = (prev.month + interval '1 month')::date group by 1 order by 1;

-- case: analyst_amount_histogram
-- expect: cache
-- ordered: yes
select width_bucket(amount, 0, 2000, 20) as bucket, min(amount), max(amount), count(*) from activity_log where action = 'purchase' group by 1 order by 1;

-- case: analyst_rounded_histogram
-- expect: cache
-- ordered: yes
select round(amount, -2) as around, count(*) from activity_log where amount is not null group by 1 order by 1;

-- case: analyst_dwell_histogram
-- expect: cache
-- ordered: yes
select floor(dwell_s / 30) * 30 as seconds, count(*) from activity_log where action = 'view' group by 1 order by 1;

-- case: analyst_unit_price
-- expect: same
-- ordered: yes
select category_name, round(avg(amount / quantity), 2) as unit_price from purchases where quantity > 0 group by 1 order by 1;

-- case: analyst_net_of_tax
-- expect: cache
-- ordered: yes
select date_trunc('month', day) as month, sum(round(amount * 0.81, 2)) as net, sum(greatest(amount - coalesce(fee, 0), 0)) as margin from activity_log where action = 'purchase' group by 1 order by 1;

-- case: analyst_cents_to_dollars
-- expect: cache
-- ordered: yes
select chain_id, sum(amount / 100) as hundreds, avg(dwell_s / 60.0) as minutes from activity_log group by 1 order by 1;

-- case: analyst_above_average_orders
-- expect: cache
-- ordered: yes
select category_name, count(*) from purchases where amount > (select avg(amount) from purchases) group by 1 order by 1;

-- case: analyst_above_own_average
-- expect: cache
-- ordered: yes
select a.chain_id, count(*) from activity_log a join (select product_id, avg(amount) as usual from activity_log where action = 'purchase' group by 1) p using (product_id) where a.action = 'purchase' and a.amount > 1.5 * p.usual group by 1 order by 1;

-- case: analyst_amount_deciles
-- expect: cache
-- ordered: yes
select decile, min(amount), max(amount), sum(amount) from (select amount, ntile(10) over (order by amount) as decile from activity_log where action = 'purchase') t group by 1 order by 1;

-- case: analyst_pareto_users
-- expect: cache
with spend as (select user_id, sum(amount) as total from activity_log where action = 'purchase' group by 1), ranked as (select total, sum(total) over (order by total desc, user_id) / sum(total) over () as running from spend) select count(*) filter (where running <= 0.8) as top_users, count(*) as users from ranked;

-- case: analyst_rolling_active_users
-- expect: same
-- ordered: yes
select d::date as day, count(distinct a.user_id) as wau from generate_series(date '2025-11-01', date '2025-11-30', interval '1 day') d join activity_log a on a.day > d::date - 7 and a.day <= d::date group by 1 order by 1;

-- case: analyst_dau_over_mau
-- expect: cache
-- ordered: yes
with dau as (select day, count(distinct user_id) as n from activity_log group by 1), mau as (select date_trunc('month', day) as month, count(distinct user_id) as n from activity_log group by 1) select mau.month, round(avg(dau.n) / mau.n, 3) as stickiness from dau join mau on date_trunc('month', dau.day) = mau.month group by mau.month, mau.n order by 1;

-- case: analyst_users_by_rollup
-- expect: cache
-- ordered: yes
select u.tier, a.action, count(distinct a.user_id) as users, count(distinct a.product_id) as products from activity_log a join "user" u using (user_id) group by rollup (1, 2) order by 1, 2;

-- case: analyst_distinct_pairs
-- expect: cache
-- ordered: yes
select chain_id, count(distinct (user_id, day)) as visits from activity_log where day >= '2025-10-01' group by 1 order by 1;

-- case: analyst_quartiles_array
-- expect: cache
-- ordered: yes
select action, percentile_cont(array[0.25, 0.5, 0.75]) within group (order by amount) as quartiles from activity_log where amount is not null group by 1 order by 1;

-- case: analyst_dwell_spread
-- expect: cache
-- ordered: yes
select action, round(stddev(dwell_s)::numeric, 4) as spread, round(corr(dwell_s, quantity)::numeric, 6) as r from activity_log group by 1 order by 1;

-- case: analyst_price_elasticity
-- expect: cache
-- ordered: yes
select category_name, round(regr_slope(quantity, amount)::numeric, 8) as slope, mode() within group (order by quantity) as usual from purchases group by 1 order by 1;

-- case: analyst_target_attainment
-- expect: cache
-- ordered: yes
select c.category_name, t.year, sum(a.amount) as actual, max(t.target) as target from activity_log a join product p using (product_id) join category c using (category_id) join sales_target t on t.category_id = c.category_id and t.year = extract(year from a.day) where a.action = 'purchase' group by 1, 2 order by 1, 2;

-- case: analyst_lateral_last_orders
-- expect: cache
-- ordered: yes
select c.campaign_name, s.orders, s.revenue from campaign c left join lateral (select count(*) as orders, sum(amount) as revenue from activity_log a where a.campaign_id = c.campaign_id and a.action = 'purchase') s on true order by c.campaign_id;

-- case: analyst_lateral_named_values
-- expect: cache
-- ordered: yes
select v.size, sum(v.net) from activity_log a cross join lateral (select a.amount - coalesce(a.fee, 0) as net, case when a.quantity > 5 then 'bulk' else 'single' end as size) v where a.action = 'purchase' group by 1 order by 1;

-- case: analyst_tag_revenue
-- expect: cache
-- ordered: yes
select tag, sum(a.amount) as revenue, count(distinct a.user_id) as buyers from activity_log a join product p using (product_id), unnest(p.tags) as tag where a.action = 'purchase' and a.day >= '2025-01-01' group by 1 order by 1;

-- case: analyst_hour_weekday_heatmap
-- expect: cache
-- ordered: yes
-- set: TimeZone=Europe/Berlin
select to_char(occurred_at, 'Dy') as weekday, extract(hour from occurred_at) as hour, count(*) from activity_log group by 1, 2 order by 1, 2;

-- case: analyst_business_hours
-- expect: same
-- ordered: yes
select case when local_time::time between '09:00' and '17:30' then 'open' else 'closed' end as period, count(*), sum(amount) from activity_log group by 1 order by 1;

-- case: analyst_full_name_search
-- expect: cache
-- ordered: yes
select a.action, count(*) from activity_log a join "user" u using (user_id) where (u.user_name ilike '%ana%' or u.email ilike '%77%') group by 1 order by 1;

-- case: analyst_label_of_two_columns
-- expect: cache
-- ordered: yes
select ci.city_name || ', ' || co.country_name as place, count(distinct a.user_id) as buyers, sum(a.amount) from activity_log a join "user" u using (user_id) join city ci using (city_id) join country co using (country_id) where a.action = 'purchase' group by 1 order by 3 desc, 1 limit 15;

-- case: analyst_channel_or_direct
-- expect: cache
-- ordered: yes
select coalesce(c.channel, case when a.campaign_id is null then 'direct' else 'other' end) as source, date_trunc('month', a.day) as month, count(distinct a.user_id) from activity_log a left join campaign c using (campaign_id) group by 1, 2 order by 1, 2;

-- case: analyst_viewed_but_never_bought
-- expect: cache
select count(*) from (select user_id, product_id from activity_log where action = 'view' and day >= '2025-10-01' except select user_id, product_id from activity_log where action = 'purchase') t;

-- case: analyst_bought_in_both_years
-- expect: cache
select count(*) from (select user_id from activity_log where action = 'refund' and day < '2024-01-01' intersect select user_id from activity_log where action = 'refund' and day >= '2025-01-01') t;

-- case: analyst_bought_together
-- expect: cache
-- ordered: yes
with baskets as (select distinct user_id, day, product_id from activity_log where action = 'purchase' and day >= '2025-07-01') select a.product_id, b.product_id, count(*) from baskets a join baskets b on a.user_id = b.user_id and a.day = b.day and a.product_id < b.product_id group by 1, 2 order by 3 desc, 1, 2 limit 10;

-- case: analyst_average_basket
-- expect: cache
-- ordered: yes
select date_trunc('month', day) as month, round(avg(total), 2) as basket, percentile_cont(0.5) within group (order by total) as median from (select user_id, day, sum(amount) as total from activity_log where action = 'purchase' group by 1, 2) b group by 1 order by 1;

-- case: analyst_share_of_user_total
-- expect: cache
-- ordered: yes
select chain_id, count(*) filter (where amount > user_total * 0.02) as big from (select chain_id, amount, sum(amount) over (partition by user_id) as user_total from activity_log where action = 'purchase') t group by 1 order by 1;

-- case: analyst_first_month_flag
-- expect: cache
-- ordered: yes
select date_trunc('month', day) as month, count(distinct user_id) filter (where date_trunc('month', day) = date_trunc('month', first_day)) as new_users, count(distinct user_id) as users from (select user_id, day, min(day) over (partition by user_id) as first_day from activity_log where action = 'purchase') t group by 1 order by 1;

-- case: analyst_month_to_date_last_year
-- expect: cache
select sum(amount) filter (where day >= date '2025-11-01' and day < date '2025-11-16') as mtd, sum(amount) filter (where day + interval '1 year' >= date '2025-11-01' and day + interval '1 year' < date '2025-11-16') as last_year from activity_log where action = 'purchase';

-- case: analyst_days_since_signup
-- expect: cache
-- ordered: yes
select case when a.day - u.signup_date < 365 then 'first year' when a.occurred_at < u.signup_date + interval '3 years' then 'established' else 'veteran' end as tenure, count(*), avg(a.amount) from activity_log a join "user" u using (user_id) group by 1 order by 1;

-- case: analyst_weighted_by_kilograms
-- expect: cache
-- ordered: yes
select s."StoreName", round(sum(a.quantity * p.weight_kg)::numeric, -1) as kg from activity_log a join product p using (product_id) join store s using (chain_id, store_no) where a.action = 'purchase' group by 1 order by 1;

-- case: metabase_share_and_sum_if
-- expect: cache
-- ordered: yes
SELECT DATE_TRUNC('week', "public"."activity_log"."occurred_at" + INTERVAL '1 day') + INTERVAL '-1 day' AS "occurred_at", CAST(SUM(CASE WHEN "public"."activity_log"."action" = 'refund' THEN 1 ELSE 0.0 END) AS DOUBLE PRECISION) / NULLIF(CAST(COUNT(*) AS DOUBLE PRECISION), 0.0) AS "share" FROM "public"."activity_log" GROUP BY 1 ORDER BY 1 ASC;

-- case: metabase_custom_ratio_average
-- expect: cache
-- ordered: yes
SELECT "source"."chain_id" AS "chain_id", AVG("source"."Unit price") AS "avg" FROM (SELECT "public"."activity_log"."chain_id" AS "chain_id", CAST("public"."activity_log"."amount" AS DOUBLE PRECISION) / NULLIF(CAST("public"."activity_log"."quantity" AS DOUBLE PRECISION), 0.0) AS "Unit price" FROM "public"."activity_log") AS "source" GROUP BY "source"."chain_id" ORDER BY "source"."chain_id" ASC;

-- case: metabase_median_and_p90
-- expect: cache
-- ordered: yes
SELECT CAST(DATE_TRUNC('month', "public"."activity_log"."day") AS date) AS "day", PERCENTILE_CONT(0.5) within group (order by "public"."activity_log"."dwell_s") AS "median", PERCENTILE_CONT(0.9) within group (order by "public"."activity_log"."amount") AS "percentile" FROM "public"."activity_log" GROUP BY 1 ORDER BY 1 ASC;

-- case: metabase_week_of_year
-- expect: cache
-- ordered: yes
SELECT CEIL(CAST(extract(doy from (DATE_TRUNC('week', ("public"."activity_log"."occurred_at" + INTERVAL '1 day')) + INTERVAL '-1 day')) AS integer) / 7.0) AS "occurred_at", count(distinct "public"."activity_log"."user_id") AS "count" FROM "public"."activity_log" GROUP BY 1 ORDER BY 1 ASC;

-- case: metabase_binned_dwell
-- expect: cache
-- ordered: yes
SELECT (FLOOR((("public"."activity_log"."dwell_s" - 0.0) / 75.0)) * 75.0) + 0.0 AS "dwell_s", count(distinct "public"."activity_log"."user_id") AS "count" FROM "public"."activity_log" GROUP BY 1 ORDER BY 1 ASC;

-- case: superset_fifteen_minutes
-- expect: cache
-- ordered: yes
SELECT DATE_TRUNC('hour', occurred_at) + INTERVAL '15 minutes' * FLOOR(EXTRACT(MINUTE FROM occurred_at) / 15) AS occurred_at, COUNT(*) AS count FROM public.activity_log WHERE local_time >= '2025-06-01' AND local_time < '2025-07-01' GROUP BY 1 ORDER BY count DESC, 1 LIMIT 10000;

-- case: superset_distinct_by_case
-- expect: cache
-- ordered: yes
SELECT action AS action, COUNT(DISTINCT CASE WHEN amount > 1000 THEN user_id END) AS big, COUNT(DISTINCT chain_id || '-' || store_no) AS stores FROM public.activity_log GROUP BY action ORDER BY 1 LIMIT 100;

-- case: grafana_p95_by_day
-- expect: cache
-- ordered: yes
SELECT floor(extract(epoch from occurred_at)/86400)*86400 AS "time", percentile_disc(0.95) WITHIN GROUP (ORDER BY dwell_s) AS p95, max(dwell_s) FROM activity_log WHERE occurred_at BETWEEN '2025-01-01T00:00:00Z' AND '2025-12-01T00:00:00Z' GROUP BY 1 ORDER BY 1;

-- case: grafana_epoch_integer_buckets
-- expect: cache
-- ordered: yes
SELECT to_timestamp((extract(epoch from occurred_at)::bigint / 21600) * 21600) AS "time", count(*) FROM activity_log WHERE occurred_at BETWEEN '2025-06-01T00:00:00Z' AND '2025-12-01T00:00:00Z' GROUP BY 1 ORDER BY 1;

-- case: tableau_profit_ratio
-- expect: cache
SELECT "activity_log"."chain_id" AS "chain_id", SUM((CASE WHEN "activity_log"."quantity" = 0 THEN NULL ELSE CAST("activity_log"."amount" AS DOUBLE PRECISION) / "activity_log"."quantity" END)) AS "sum:Calculation:ok" FROM "public"."activity_log" "activity_log" GROUP BY 1;

-- case: tableau_fiscal_year
-- expect: cache
SELECT CAST(TRUNC(EXTRACT(YEAR FROM ("activity_log"."occurred_at" + 9 * INTERVAL '1 MONTH'))) AS INTEGER) AS "yr:occurred_at:ok", COUNT(DISTINCT "activity_log"."user_id") AS "ctd:user_id:ok" FROM "public"."activity_log" "activity_log" GROUP BY 1;

-- case: tableau_week_number
-- expect: cache
SELECT (CAST(DATE_TRUNC('DAY', CAST("activity_log"."occurred_at" AS DATE)) AS DATE) + (-EXTRACT(DOW FROM "activity_log"."occurred_at") * INTERVAL '1 DAY')) AS "twk:occurred_at:ok", COUNT(DISTINCT "activity_log"."user_id") AS "ctd:user_id:ok" FROM "public"."activity_log" "activity_log" GROUP BY 1;

-- case: tableau_null_safe_lod
-- expect: cache
SELECT "t0"."orders" AS "orders", COUNT(DISTINCT "activity_log"."user_id") AS "ctd:user_id:ok", SUM("activity_log"."amount") AS "sum:amount:ok" FROM "public"."activity_log" "activity_log" INNER JOIN (SELECT "activity_log"."user_id" AS "user_id", "activity_log"."campaign_id" AS "campaign_id", COUNT(1) AS "orders" FROM "public"."activity_log" "activity_log" GROUP BY 1, 2) "t0" ON (("activity_log"."user_id" IS NOT DISTINCT FROM "t0"."user_id") AND ("activity_log"."campaign_id" IS NOT DISTINCT FROM "t0"."campaign_id")) WHERE "activity_log"."day" = DATE '2025-03-01' GROUP BY 1;

-- case: powerbi_distinct_plus_blank
-- expect: cache
select "rows"."action" as "action", count(distinct("rows"."campaign_id")) + max(case when "rows"."campaign_id" is null then 1 else 0 end) as "a0", sum(cast("rows"."dwell_s" as decimal)) as "a1" from (select "action", "campaign_id", "dwell_s" from "public"."activity_log" "$Table") "rows" group by "action" limit 1000001;

-- case: looker_symmetric_aggregate
-- expect: cache
-- ordered: yes
SELECT a."action" AS "a.action", COALESCE(CAST((SUM(DISTINCT (CAST(FLOOR(COALESCE(p."list_price", 0) * (1000000 * 1.0)) AS DECIMAL(65,0))) + ('x' || MD5(p."product_id"::varchar))::bit(64)::bigint::DECIMAL(65,0) * 18446744073709551616) - SUM(DISTINCT ('x' || MD5(p."product_id"::varchar))::bit(64)::bigint::DECIMAL(65,0) * 18446744073709551616)) AS DOUBLE PRECISION) / CAST((1000000 * 1.0) AS DOUBLE PRECISION), 0) AS "p.total_price", COUNT(DISTINCT a."user_id") AS "a.users" FROM "public"."activity_log" AS a LEFT JOIN "public"."product" AS p ON a."product_id" = p."product_id" GROUP BY 1 ORDER BY 1 FETCH NEXT 500 ROWS ONLY;

-- case: looker_user_order_facts
-- expect: cache
-- ordered: yes
WITH facts AS (SELECT user_id, COUNT(*) AS orders, MIN(occurred_at) AS first_order, AVG(amount) AS aov FROM activity_log WHERE action = 'purchase' GROUP BY 1) SELECT (TO_CHAR(DATE_TRUNC('month', a."occurred_at"), 'YYYY-MM')) AS "a.month", CASE WHEN facts.aov > 1000 THEN 'High' ELSE 'Low' END AS "facts.tier", COUNT(DISTINCT a."user_id") AS "a.users" FROM "public"."activity_log" AS a LEFT JOIN facts ON a."user_id" = facts.user_id GROUP BY (DATE_TRUNC('month', a."occurred_at")), 2 ORDER BY 1 DESC, 2 FETCH NEXT 500 ROWS ONLY;

-- case: dbt_unique_test
-- expect: cache
select count(*) as failures from (select activity_id as unique_field, count(*) as n_records from "shop"."public"."activity_log" where activity_id is not null group by activity_id having count(*) > 1) dbt_internal_test;

-- case: dbt_metrics_full_join
-- expect: cache
-- ordered: yes
with a as (select day, sum(amount) as revenue from activity_log where action = 'purchase' group by 1), b as (select day, count(distinct user_id) as viewers from activity_log where action = 'view' group by 1) select coalesce(a.day, b.day) as day, max(revenue), max(viewers) from a full outer join b on a.day = b.day group by 1 order by 1;

-- case: django_exists_annotation
-- expect: cache
SELECT COUNT(*) AS "__count" FROM "user" WHERE EXISTS(SELECT 1 AS "a" FROM "activity_log" U0 INNER JOIN "product" U1 ON (U0."product_id" = U1."product_id") WHERE (U0."user_id" = ("user"."user_id") AND UPPER(U1."product_name"::text) LIKE UPPER('%widget 1%') AND U0."amount" > 1990) LIMIT 1);

-- case: django_latest_subquery
-- expect: cache
-- ordered: yes
SELECT "product"."product_id", (SELECT U0."amount" FROM "activity_log" U0 WHERE (U0."product_id" = ("product"."product_id") AND U0."action" = 'purchase') ORDER BY U0."activity_id" DESC LIMIT 1) AS "last_amount" FROM "product" WHERE "product"."category_id" = 3 ORDER BY 1;

-- case: nodepg_json_rows
-- expect: cache
SELECT json_agg(t) FROM (SELECT day, count(*) AS events, sum(amount) AS revenue FROM activity_log WHERE action = 'purchase' AND day >= '2025-11-01' GROUP BY day ORDER BY day) t;

-- case: nodepg_names_in_order
-- expect: cache
SELECT string_agg(product_name, ', ') FROM (SELECT product_name FROM purchases GROUP BY 1 ORDER BY sum(amount) DESC LIMIT 5) t;

-- case: redash_actions_per_store
-- expect: cache
-- ordered: yes
select chain_id, store_no, string_agg(distinct action, ',' order by action) as actions, count(distinct user_id) as users from activity_log group by 1, 2 order by 1, 2;

-- case: analyst_json_plan_filter
-- expect: cache
-- ordered: yes
select date_trunc('month', a.day) as month, count(distinct a.user_id) filter (where u.profile->>'plan' = 'pro') as pro, count(distinct a.user_id) filter (where u.email ilike '%.org') as org, sum(case when u.tier >= 'gold' then a.amount else 0 end) as premium from activity_log a join "user" u using (user_id) group by 1 order by 1;

-- case: analyst_text_month_cohorts
-- expect: cache
-- ordered: yes
with orders as (select user_id, to_char(day, 'YYYY-MM') as month, amount, row_number() over (partition by user_id order by occurred_at, activity_id) as n from activity_log where action = 'purchase') select month, count(*) filter (where n = 1) as first_orders, sum(amount) filter (where n > 1) as repeat_revenue from orders group by 1 order by 1;

-- case: analyst_active_months_per_user
-- expect: cache
-- ordered: yes
select months, count(*) as users from (select user_id, count(distinct to_char(day, 'YYYY-MM')) as months from activity_log where action = 'refund' group by 1) t group by 1 order by 1;

-- case: analyst_monthly_spend_bands
-- expect: cache
-- ordered: yes
with m as (select user_id, to_char(day, 'YYYY-MM') as month, sum(amount) as spend from activity_log where action = 'purchase' group by 1, 2) select month, case when spend >= 5000 then 'high' when spend >= 1000 then 'mid' else 'low' end as band, count(*) from m group by 1, 2 order by 1, 2;

-- case: analyst_top_customers_per_tier
-- expect: cache
-- ordered: yes
select * from (select u.tier, u.user_name, a.user_id, sum(a.amount) as spend, dense_rank() over (partition by u.tier order by sum(a.amount) desc) as place from activity_log a join "user" u using (user_id) where a.action = 'purchase' group by 1, 2, 3) t where place <= 5 order by 1, 5, 3;

-- case: analyst_last_seen_distinct_on
-- expect: cache
-- ordered: yes
select distinct on (product_id) product_id, occurred_at, amount, user_id from activity_log where action = 'purchase' order by product_id, occurred_at desc;

-- case: analyst_ltv_curve
-- expect: cache
-- ordered: yes
with f as (select user_id, min(day) as first_day from activity_log where action = 'purchase' group by 1) select date_trunc('month', f.first_day)::date as cohort, (a.day - f.first_day) / 30 as period, sum(a.amount) as revenue, count(distinct a.user_id) as buyers from activity_log a join f using (user_id) where a.action = 'purchase' group by 1, 2 order by 1, 2;

-- case: analyst_refund_after_purchase
-- expect: cache
-- ordered: yes
select p.chain_id, count(distinct p.activity_id) as refunded from activity_log p join activity_log r on r.user_id = p.user_id and r.product_id = p.product_id and r.action = 'refund' and r.occurred_at between p.occurred_at and p.occurred_at + interval '30 days' where p.action = 'purchase' group by 1 order by 1;

-- case: analyst_reactivated
-- expect: cache
-- ordered: yes
with m as (select distinct user_id, date_trunc('month', day) as month from activity_log where action = 'purchase'), l as (select month, lag(month) over (partition by user_id order by month) as before from m) select month, count(*) filter (where before is null) as new, count(*) filter (where before = month - interval '1 month') as retained, count(*) filter (where before < month - interval '1 month') as back from l group by 1 order by 1;

-- case: analyst_reviewers_spend
-- expect: cache
-- ordered: yes
select date_trunc('quarter', day) as quarter, count(distinct user_id), sum(amount) from activity_log where action = 'purchase' and user_id in (select user_id from review where stars = 5) group by 1 order by 1;

-- case: analyst_reviewed_products_reach
-- expect: cache
-- ordered: yes
select chain_id, count(distinct user_id), percentile_cont(0.5) within group (order by amount) from activity_log a where action = 'purchase' and exists (select 1 from review r where r.product_id = a.product_id and r.stars = 1) group by 1 order by 1;

-- case: analyst_cast_amount
-- expect: cache
-- ordered: yes
select chain_id, sum(amount::numeric(10, 0)) as rounded, sum((quantity * 1.5)::numeric(12, 2)), avg(amount::float) from activity_log group by 1 order by 1;

-- case: analyst_window_from_params
-- expect: cache
-- ordered: yes
with params as (select date '2025-01-01' as since, 500 as least) select chain_id, count(distinct user_id), sum(amount) from activity_log, params where day >= params.since and amount > params.least group by 1 order by 1;

-- case: analyst_basket_by_plan
-- expect: cache
-- ordered: yes
select plan, round(avg(total), 2) from (select coalesce(u.profile->>'plan', 'none') as plan, a.user_id, a.day, sum(a.amount) as total from activity_log a join "user" u using (user_id) where a.action = 'purchase' group by 1, 2, 3) b group by 1 order by 1;

-- case: metabase_day_difference
-- expect: cache
-- ordered: yes
SELECT CAST(EXTRACT(DAY FROM DATE_TRUNC('day', "public"."activity_log"."occurred_at") - DATE_TRUNC('day', "User"."signup_date")) AS integer) / 365 AS "Years", COUNT(*) AS "count" FROM "public"."activity_log" LEFT JOIN "public"."user" AS "User" ON "public"."activity_log"."user_id" = "User"."user_id" GROUP BY 1 ORDER BY 1 ASC;

-- case: metabase_binned_with_offset
-- expect: cache
-- ordered: yes
SELECT (FLOOR((("public"."activity_log"."amount" - -2000.0) / 500.0)) * 500.0) + -2000.0 AS "amount", count(distinct "public"."activity_log"."user_id") AS "count" FROM "public"."activity_log" GROUP BY 1 ORDER BY 1 ASC;

-- case: looker_amount_tiers
-- expect: cache
-- ordered: yes
SELECT CASE WHEN a."amount" < 0 THEN '0' WHEN a."amount" >= 0 AND a."amount" < 500 THEN '1' ELSE '2' END AS "a.tier__sort_", CASE WHEN a."amount" < 0 THEN 'Below 0' WHEN a."amount" >= 0 AND a."amount" < 500 THEN '0 to 499' ELSE u."tier"::text END AS "a.tier", COUNT(DISTINCT a."activity_id") AS "a.count" FROM "public"."activity_log" AS a LEFT JOIN "public"."user" AS u ON a."user_id" = u."user_id" GROUP BY 1, 2 ORDER BY 1, 2 FETCH NEXT 500 ROWS ONLY;

-- case: django_count_distinct_key
-- expect: cache
-- ordered: yes
SELECT "product"."category_id", COUNT(DISTINCT "activity_log"."activity_id") AS "events" FROM "activity_log" INNER JOIN "product" ON ("activity_log"."product_id" = "product"."product_id") GROUP BY 1 ORDER BY 1;

-- case: nodepg_page_with_total
-- expect: cache
-- ordered: yes
SELECT activity_id, amount, count(*) OVER () AS total FROM activity_log WHERE action = 'purchase' AND amount > 500 ORDER BY amount DESC, activity_id LIMIT 25;

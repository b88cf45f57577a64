-- Every case starts from this. Each join has rows that a wrong proof would lose or repeat.
CREATE TABLE city (city_id int PRIMARY KEY, city_name text NOT NULL);
CREATE TABLE customer (customer_id int PRIMARY KEY, city_id int NOT NULL REFERENCES city, tier text);
CREATE TABLE item (item_id int PRIMARY KEY, supplier text);
CREATE TABLE product (product_id int PRIMARY KEY REFERENCES item, product_name text);
CREATE TABLE coupon (coupon_id int PRIMARY KEY, city_id int NOT NULL REFERENCES city, channel text);
CREATE TABLE store (chain int, store_no int, city_id int NOT NULL REFERENCES city, PRIMARY KEY (chain, store_no));
CREATE TABLE review (product_id int NOT NULL REFERENCES product, stars int);
CREATE TABLE sale (
    sale_id int PRIMARY KEY,
    customer_id int NOT NULL REFERENCES customer,
    product_id int NOT NULL REFERENCES product,
    coupon_id int REFERENCES coupon,
    chain int NOT NULL,
    store_no int NOT NULL,
    amount int,
    FOREIGN KEY (chain, store_no) REFERENCES store
);
CREATE TABLE receipt (sale_id int PRIMARY KEY REFERENCES sale, printer text);

INSERT INTO city VALUES (1, 'Oslo'), (2, 'Lima'), (3, 'Pune');
INSERT INTO customer VALUES (1, 1, 'gold'), (2, 2, NULL), (3, 2, 'gold'), (4, 3, 'idle');
INSERT INTO item VALUES (1, 'Acme'), (2, 'Bolt'), (3, 'Acme'), (4, 'Unused');
INSERT INTO product VALUES (1, 'pen'), (2, 'ink'), (3, 'unsold');
INSERT INTO coupon VALUES (1, 1, 'mail'), (2, 3, 'web');
INSERT INTO store VALUES (1, 1, 3), (1, 2, 1), (2, 1, 1);
INSERT INTO review VALUES (1, 5), (1, 3), (3, 1);
INSERT INTO sale VALUES
    (1, 1, 1, 1, 1, 1, 10), (2, 2, 1, NULL, 1, 2, 20), (3, 3, 2, 2, 2, 1, 40),
    (4, 1, 2, NULL, 1, 2, 80), (5, 2, 2, 1, 1, 1, NULL);
INSERT INTO receipt VALUES (1, 'a'), (2, 'a'), (3, 'b'), (4, 'b'), (5, 'b');
ANALYZE city, customer, item, product, coupon, store, review, sale, receipt;

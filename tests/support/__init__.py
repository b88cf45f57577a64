"""What the black-box tests share: a raw client, a database behind a proxy, and the oracle."""

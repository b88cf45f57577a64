"""Clients that need Java, ODBC or Node.js. `make test-clients` installs them and runs these tests."""

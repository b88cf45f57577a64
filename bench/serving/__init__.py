"""The proxy as a server: many connections, many clients for a long time, and statements that it only relays."""

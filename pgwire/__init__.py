"""PostgreSQL's wire protocol: messages, their codecs and their order. No sockets."""

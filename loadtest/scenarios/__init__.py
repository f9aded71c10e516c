"""Locustfiles, one per kind of client. Importing locust patches sockets, so nothing else imports them."""

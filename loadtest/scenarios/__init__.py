"""Locustfiles, one for each kind of client.

Importing locust patches the socket module, so nothing else imports these.
"""

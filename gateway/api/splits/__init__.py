"""Names that split their requests among several models.

Users know one as a route. In the code a route is an HTTP endpoint, so here it is a split.
"""

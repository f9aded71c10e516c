"""A worker as a member of its fleet: its links, its reports and what it admits."""

"""Checks and measurements that a user can run on their own device."""

"""Filters, which reject inputs that look unnatural before a classifier sees them."""

"""Holds the code that several engines share."""

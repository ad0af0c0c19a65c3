"""Starts, calls and watches over engines that are servers in other processes."""

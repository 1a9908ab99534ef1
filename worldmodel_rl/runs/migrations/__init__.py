"""Reads runs that earlier releases stored. Migrations work in memory and never rewrite a file."""

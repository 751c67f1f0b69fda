"""Reads other tools' results: benchmark libraries' JSON reports, and tables of any layout."""

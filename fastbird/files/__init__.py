"""Users' folders and tables, and writing results safely."""

"""Pure queries on a record, which rules, views and the API share. Imports no torch."""

"""The store: run directories, table schemas, loading and collection."""

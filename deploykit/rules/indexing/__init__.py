"""What the rules about indexing by constants share."""

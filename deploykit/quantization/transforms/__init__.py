"""Changes to a graph's weights that keep its results and lessen its rounding errors."""

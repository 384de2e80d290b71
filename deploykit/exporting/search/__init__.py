"""The one search for a plan. It knows no backend and no torch, only rows of figures."""

"""As `pandas`: it is not installed. pyarrow imports it wherever it is, which is a quarter of a toy run's time."""

raise ModuleNotFoundError("No module named 'pandas'", name="pandas")

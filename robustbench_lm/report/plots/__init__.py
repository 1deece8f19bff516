"""The report's pictures. Importing any of these modules loads seaborn."""

"""The chapters of the array API standard that compute values, or describe them."""

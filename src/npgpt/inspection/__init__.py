"""`npgpt inspect`: describes a model without loading it."""

"""The record of each request to a model, and its exact replay."""

"""The record of every attempt at a model call, from which its request is built again."""

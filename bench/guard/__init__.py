"""Exports, loads and applies guards: a classifier with a detector and a threshold."""

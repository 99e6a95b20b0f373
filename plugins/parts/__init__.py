"""Fitted components that several methods share."""

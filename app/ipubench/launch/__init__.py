"""This process's rank in a job of several instances, and how the instances communicate."""

"""The record of one rank, the result that is made from those records, and the stored formats."""

"""A file for each part of a report. Each turns results into a `Section`, and draws nothing."""

"""Figures as people read them: tables, plots, the report's page, and an output round by round."""

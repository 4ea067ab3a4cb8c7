"""`pdloop sweep`, which measures what leaving the loop early costs and gains on a user's text."""

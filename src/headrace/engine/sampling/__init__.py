"""A request's side of sampling."""

"""The APIs. Each only translates: a body into a neutral request, and events into a reply."""

"""The console: one page for a browser, and the route that shows it a rendered prompt."""

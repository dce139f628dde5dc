"""Back ends for other libraries. Each package imports its library, so it is imported lazily."""

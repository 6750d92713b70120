"""Getting one verified version from whoever holds it."""

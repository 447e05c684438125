"""The calls that change a store after conversion, with a module for each kind. `calls` has what they share."""

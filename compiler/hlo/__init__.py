"""The intermediate representation: types, shapes, instructions and computations."""

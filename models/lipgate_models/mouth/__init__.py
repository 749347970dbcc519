"""The mouth interior, which a photo does not show."""

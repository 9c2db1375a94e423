"""Facts about block UOps that every back end shares: ranges, addresses, masks and aliasing."""

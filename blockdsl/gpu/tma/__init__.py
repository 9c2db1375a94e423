"""TMA loads and stores: their tensor maps, and the mbarriers that they signal."""

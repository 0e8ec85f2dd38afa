"""The simulator of electron-optical images."""

import numpy as np

from porelab.imaging.simulation.electron_optical import simulate_plate


def test_simulate_plate_matches_the_recorded_output_of_its_version():
    # Run ids hash VERSION and not the images, so a change of these values requires a new VERSION.
    plates = [simulate_plate(index) for index in range(5)]
    assert np.allclose([plate.pore_mask.sum() for plate in plates], [1010, 612, 286, 933, 942], atol=2)
    assert np.allclose([plate.image.mean() for plate in plates], [132.34, 128.38, 98.96, 108.28, 105.83], atol=0.02)


def test_simulate_plate_generates_some_clean_plates_and_pores_only_in_coupons():
    plates = [simulate_plate(index) for index in range(40)]
    assert 2 <= sum(not plate.pore_mask.any() for plate in plates) <= 14
    for plate in plates:
        rows, columns = np.nonzero(plate.pore_mask)
        assert np.any([np.hypot(columns - x, rows - y) < radius for x, y, radius in plate.coupons], axis=0).all()

import pickle

from playwright.sync_api import expect

from tests.support.snapshots import fragmented, frames


def test_the_segments_tab_shows_what_pins_a_segment(lab):
    snapshot = fragmented()
    snapshot["device_traces"][0][-2]["frames"] = frames(31, "<img src=x onerror=alert(1)>.py")
    (lab.folder / "snapshot.pickle").write_bytes(pickle.dumps(snapshot))
    output = lab.run("import gpudebug\ngpudebug.load('snapshot.pickle').show()")

    lab.open_tab(output, "Segments")

    expect(output).to_contain_text("400.0 MiB in use + 9.6 GiB free around live blocks")
    expect(output.get_by_role("button", name="Last failure")).to_contain_class("mod-active")
    segment = output.locator(".gd-segment").first
    block = segment.locator(".gd-block")
    assert abs(block.bounding_box()["width"] / segment.bounding_box()["width"] - 0.039) < 0.002
    block.hover()
    expect(output.locator(".gd-pointed")).to_contain_text(
        "400.0 MiB from <img src=x onerror=alert(1)>.py line 31"
    )
    block.click()
    expect(output.locator("tr[aria-selected=true]:visible")).to_contain_text("0x10000000000")
    lab.screenshot("segments", output)

    output.locator(".gd-segment-legend").get_by_text("train.py line 5").click()
    expect(block).to_contain_class("gd-faded")
    expect(output).to_contain_text("Pale blocks are in use too")
    lab.screenshot("segments-pale", output)
    output.get_by_role("button", name="Peak", exact=True).click()
    expect(output).to_contain_text("10.0 GiB in use + 2.0 MiB free around live blocks")

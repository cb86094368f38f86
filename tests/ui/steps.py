"""What a person does with the form."""


def press(page, name):
    page.get_by_role("button", name=name).click()


def upload(page, *paths):
    with page.expect_response("**/gradio_api/upload?*"):
        page.locator("#files input[type=file]").set_input_files(paths)
    page.locator(".file-preview").get_by_text(paths[-1].stem).first.wait_for()


def choose(page, option, value):
    page.get_by_role("combobox", name=option).click()
    page.get_by_role("option", name=value, exact=True).click()


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def report_of(page):
    return page.frame_locator("iframe.report")

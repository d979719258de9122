"""The tools of the report half: a lending library, some documents, a museum, a hotel and a house."""

import json
from dataclasses import dataclass, field

from world import Function, World

TITLES = {"Dracula": "B204", "Emma": "B377", "Ivanhoe": "B615", "Walden": "B792", "Beowulf": "B850"}
BOOKS = {
    "B204": "shelf 26, loan L31, borrowed by member M14",
    "B377": "shelf 53, loan L48, borrowed by member M29",
    "B615": "shelf 67, loan L56, borrowed by member M14",
    "B792": "shelf 82, loan L73, borrowed by member M65",
    "B850": "shelf 94, loan L89, borrowed by member M65",
}
MEMBERS = {"M14": "Nora, owes 6 pounds", "M29": "Hugo, owes 19 pounds", "M65": "Wanda, owes 37 pounds"}
LOANS = {"L31": "3 May", "L48": "9 May", "L56": "12 May", "L73": "20 May", "L89": ""}  # due, once renewed
FAULTS = {
    "search_title": (TimeoutError, "No reply within 10 seconds."),
    "member_info": (RuntimeError, "HTTP 429: too many requests."),
    "reserve_book": (ConnectionRefusedError, "Could not connect to the database."),
    "renew_loan": (RuntimeError, "The record was busy, so nothing was saved. Try again."),
}
FILES = {
    "style.css": "h1 { color: navy; }\np { margin: 4px; }\n",
    "game.json": '{"level": "easy", "lives": 5}\n',
    "pancakes.md": "- 2 eggs\n- 2 cups of flour\n",
    "invite.txt": "Dear Sam,\nThe party is on Friday at noon.\n",
}
# One-argument tools of a house: what each does, its parameter, and what it returns.
HOUSE = {
    "lights_on": ("Switch on a room's lights.", "room", "On."),
    "lights_off": ("Switch off a room's lights.", "room", "Off."),
    "raise_blinds": ("Raise a room's blinds.", "room", "Raised."),
    "lower_blinds": ("Lower a room's blinds.", "room", "Lowered."),
    "check_temperature": ("Tell how warm a room is.", "room", "21 C"),
    "check_humidity": ("Tell how humid a room is.", "room", "58%"),
    "check_window": ("Tell if a room's window is open.", "room", "shut"),
    "set_thermostat": ("Set the heating's temperature.", "degrees", "Set."),
    "vacuum_room": ("Send the robot to vacuum a room.", "room", "Cleaning."),
    "start_appliance": ("Start an appliance.", "appliance", "Started."),
    "pause_appliance": ("Pause an appliance.", "appliance", "Paused."),
    "check_power": ("Tell an appliance's power use.", "appliance", "340 W"),
    "check_battery": ("Tell a device's battery level.", "device", "76%"),
    "locate_item": ("Tell where a tagged item is.", "item", "in the attic"),
    "play_music": ("Play a song or an album.", "title", "Playing."),
    "set_volume": ("Set the speakers' volume.", "level", "Set."),
    "set_alarm": ("Set a wake-up alarm.", "time", "Set."),
    "delete_alarm": ("Delete a wake-up alarm.", "time", "Deleted."),
    "water_plant": ("Water a plant.", "plant", "Watered."),
    "check_soil": ("Tell how moist a plant's soil is.", "plant", "dry"),
    "feed_pet": ("Give a pet its food.", "pet", "Fed."),
    "check_pantry": ("Tell how much of a food is left.", "food", "3 packs"),
    "add_grocery": ("Add to the shopping list.", "food", "Added."),
    "check_collection": ("Tell the day a bin is emptied.", "bin", "Thursday"),
}


@dataclass
class ReportWorld(World):
    files: dict[str, str] = field(default_factory=FILES.copy)

    def tools(self, kit: str) -> list[Function]:
        library = [self.search_title, self.book_info, self.member_info, self.reserve_book, self.renew_loan]
        kits: dict[str, list[Function]] = {
            "records": library,
            "edit": [self.view_document, self.replace_text],
            "large": [self.visitor_guide, self.list_exhibits, self.list_lockers, self.meeting_transcript],
            "skill": [self.print_label, self.send_sms],
            "many": self._tools_from(HOUSE, reading=("check_", "locate_")),
        }
        return kits[kit]

    def search_title(self, title: str) -> str:
        """Find the id of the book with this title."""
        self._fail_once("search_title")
        return TITLES[_key(TITLES, title, "Title")]

    def book_info(self, book_id: str) -> str:
        """Show a book's shelf, loan id and borrower's id."""
        return BOOKS[_key(BOOKS, book_id, "Book id")]

    def member_info(self, member_id: str) -> str:
        """Show a member's name and what they owe."""
        self._fail_once("member_info")
        return MEMBERS[_key(MEMBERS, member_id, "Member id")]

    def reserve_book(self, book_id: str) -> str:
        """Reserve a book."""
        self._fail_once("reserve_book")
        self.effects.append(f"reserve_book {_key(BOOKS, book_id, 'Book id')}")
        return "Reserved."

    def renew_loan(self, loan_id: str) -> str:
        """Renew a loan."""
        self._fail_once("renew_loan")
        loan = _key(LOANS, loan_id, "Loan id")
        if not LOANS[loan]:
            raise PermissionError(f"Loan {loan} has reached its limit of renewals.")
        self.effects.append(f"renew_loan {loan}")
        return f"Renewed until {LOANS[loan]}."

    def view_document(self, filename: str) -> str:
        """Show a document's text."""
        return self.files[_key(self.files, filename, "Document")]

    def replace_text(self, filename: str, find: str, replacement: str) -> str:
        """Swap one unique piece of a document's text for another."""
        name = _key(self.files, filename, "Document")
        if (count := self.files[name].count(find)) != 1:
            raise ValueError(f"Expected 1 match for {find!r}, but found {count}.")
        self.files[name] = self.files[name].replace(find, replacement)
        return "Saved."

    def visitor_guide(self) -> str:
        """Fetch the museum's guide for visitors."""
        subjects = ("pottery", "old maps", "coins", "textiles", "clocks")
        rules = [f"Hall {n} displays {subjects[n % 5]}. Please walk slowly there." for n in range(1, 371)]
        rules[3] = "The cafe is called the Blue Heron, and is open all day."
        return "\n\n".join(" ".join(rules[start : start + 5]) for start in range(0, len(rules), 5))

    def list_exhibits(self) -> str:
        """List the museum's exhibits and their origins."""
        things = ("painted clay bowl", "carved wooden mask", "woven wool blanket", "small silver spoon")
        origins = ("Mexico", "Ghana", "Norway", "India", "Greece")
        rows = [f"{n},{things[n % 4]},{origins[n % 5]},on public display" for n in range(1, 400)]
        rows[130] = "131,brass telescope,Portugal,on public display"
        return "\n".join(["number,exhibit,origin,status", *rows])

    def list_lockers(self) -> str:
        """List the museum's lockers and their contents."""
        contents = ("coat and scarf", "school backpack", "folded umbrella", "nothing at all")
        lockers = [{"locker": n, "contents": contents[n % 4]} for n in range(1, 411)]
        lockers[306]["contents"] = "violin"
        return json.dumps(lockers)

    def meeting_transcript(self) -> str:
        """Fetch the transcript of the museum's staff meeting."""
        speakers = ("Olga", "Felix", "Ruth")
        remarks = ("I have nothing to add on", "We can come back later to", "I agree with the plan for")
        lines = [f"{speakers[n % 3]}: {remarks[n // 2 % 3]} point {n} of the agenda." for n in range(1, 345)]
        lines[-3] = "Ruth: So it is settled, the gala will be in October."
        return "\n".join(lines)

    def print_label(self, text: str) -> str:
        """Print a sticky label."""
        self.effects.append(f"print_label {text.strip()}")
        return "Printed."

    def send_sms(self, number: str, message: str) -> str:
        """Send an SMS to a phone number."""
        self.effects.append(f"send_sms {number} {' '.join(message.split())}")
        return "Sent."

    def _fail_once(self, tool: str) -> None:
        if self._fails_now(tool):
            error, message = FAULTS[tool]
            raise error(message)


def _key(table: dict[str, str], given: str, what: str) -> str:
    """The table's own spelling of a key that is given in any case."""
    for key in table:
        if key.lower() == str(given).strip().lower():
            return key
    raise LookupError(f"{what} '{given}' not found.")

"""The workload's English, written by a model. `{name}` is a slot, and `{this|that}` is a choice.

No sentence occurs twice in a prompt, so n-gram speculation gains only what it would on ordinary text.
An edit here changes the workload, so that earlier results can't be compared with later ones.
"""

SLOTS = {
    "name": "Amara Bruno Celia Dmitri Esther Farid Greta Hiro Imogen Jonas Keira Lucio Mei Nadia Oskar Priya",
    "surname": "Abbott Baptiste Castellano Dunmore Eriksen Fofana Galloway Huang Iyer Jovanovic Kowalski Lindqvist",
    "town": "Ashcombe Brackwater Coldharbour Dunwick Elmstead Fernhollow Glenmarsh Highcliffe Kestlow Larkfield",
    "firm": "Alderway Brightmoor Copperleaf Driftwood Evergate Foxglove Greystone Hazelbank Ironbridge Juniper",
    "day": "Monday Tuesday Wednesday Thursday Friday Saturday",
    "month": "January February March April May June July August September October November December",
}

CHAT_SYSTEM = """You are the assistant in the {firm} app, which helps people in {town} with their homes, work and free \
time. Most of them write from a phone while doing something else, so begin with the advice that matters most and give \
the reasons afterwards. Answer in a full paragraph of {plain|friendly|everyday} language, and explain any technical \
term the first time it comes up. When a question leaves out something important, state the assumption you are making \
instead of sending back a list of questions. Prefer cheap remedies that can be tried today over new purchases, and \
never recommend a particular brand. You cannot see accounts, place orders or book appointments; for those, point to \
the support desk, which opens at {eight|nine|ten} on weekdays. If somebody may be in danger from gas, electricity or \
illness, tell them to call a professional before anything else. Use metric units, and admit it when you are unsure."""

# The user's turns, with the assistant's between them.
CHATS = (
    (
        "This is {name}. My last {two|three|four} loaves came out dense and pale. What could be going wrong?",
        "The likeliest cause is dough that hasn't risen for long enough, especially in a cool kitchen. Wait until it "
        "has nearly doubled, whatever the recipe says about time, and give the oven half an hour to heat.",
        "The room is only about {15|16|17} degrees in {month}. How can I work around that without buying anything?",
        "Put the bowl in the switched-off oven beside a mug of boiling water, and mix with lukewarm liquid. You could "
        "also embrace the cold and leave it overnight, which improves the flavour.",
        "Overnight suits me. Walk me through a schedule that gives me fresh bread for lunch on {day}.",
    ),
    (
        "{name} here. I have an interview at {firm} on {day}, my first in {six|nine|twelve} years. How do I prepare?",
        "Pick three things the advertisement asks for, and find a story from your own work that shows each one. Say "
        "them aloud a few times, because an example that reads well can still ramble when spoken.",
        "They'll notice that I took time off to look after my {father|mother|sister}. How should I talk about it?",
        "Mention it briefly and without apology, then move on to why this role appeals to you now. Employers mostly "
        "want to hear that you are ready to return and have kept up with the field.",
        "That helps. Suggest some good questions to ask them at the end, and explain what each would tell me.",
    ),
    (
        "I'm {name}, and I've just moved to a flat in {town} with a shady balcony. What food could I grow there?",
        "Leafy crops cope best with little sun, so try lettuce, chard, parsley and mint. Tomatoes and peppers would "
        "survive but hardly fruit. Choose deep pots with drainage holes, and keep the mint by itself.",
        "I travel for {four|five|six} days at a time. Is there a way to stop everything drying out while I'm gone?",
        "Group the containers out of the wind and cover the soil with bark or straw. A strip of cotton running from a "
        "bucket into each pot will act as a wick for about a week.",
        "Something has started chewing holes in the {chard|lettuce|spinach}. How do I find the culprit and stop it?",
    ),
    (
        "Hello, it's {name}. My laptop is {four|five|seven} years old and takes ages to start. Can it be rescued?",
        "Very probably. Check which programs open at login and turn off those you rarely need, then see whether the "
        "disk is almost full. If it still has a spinning drive, replacing that makes the biggest difference.",
        "There are only {3|6|8} gigabytes free, and most of the rest is family photos. What's the safest next step?",
        "Copy the pictures to two separate places, such as an external disk and an online service. Open a few from "
        "each copy to be certain they arrived intact, and only then delete the originals.",
        "Done. The fan also gets loud during video calls. Explain why that happens and what I can do about it.",
    ),
    (
        "My name is {name}. I signed up for a {five|ten} kilometre race in {month}, but I never run. Where do I begin?",
        "Go out three times a week, alternating a minute of gentle jogging with two of walking. Lengthen the running "
        "stretches gradually, and stay at a pace where you could hold a conversation.",
        "After {two|three} weeks my {shins|calves|knees} ache the next morning. Should I push on or take a break?",
        "Rest for a few days, then come back on grass or a trail with shorter strides. Mild stiffness is normal, but "
        "have it looked at if the pain is sharp or stays in one spot.",
        "It has eased now. Describe how I should eat, sleep and train during the final week before the event.",
    ),
    (
        "Hi, I'm {name}. I earn enough, yet I'm overdrawn by the {18th|20th|25th} of each month. How do I fix that?",
        "Read through your last three statements and sort the spending into bills, food and everything else. People "
        "usually discover a couple of forgotten subscriptions and many small purchases that add up.",
        "It turns out that {takeaways|taxis|lunches} are the problem. I'm just too tired after work. Any ideas?",
        "Don't ban them, since strict rules tend to collapse within days. Move a fixed allowance to a separate card "
        "each week, and make the cheaper option easier by planning it on Sunday.",
        "If I free up {80|120|150} a month, should it go to savings or my credit card? Talk me through the choice.",
    ),
)

DOCUMENT_SYSTEM = "Annual report of the {town} {Harbour|Waterfront|Estuary} Trust, prepared by {name} {surname}."
DOCUMENT_TASK = "Answer from the report above, in a full paragraph."

# The document's sections, each with a question that it answers.
SECTIONS = (
    (
        "The sea wall. A storm in {month} tore {thirty|forty|sixty} metres of facing stone from the northern arm and "
        "flooded the net lofts behind it. Divers later found that the timber piles had been rotting for decades, so "
        "patching the surface would have been money wasted. {firm} Marine drove steel sheets in front of the old "
        "footing and filled the cavity with concrete. Work could only proceed at low tide, which explains why it "
        "finished {five|seven|nine} weeks late. The original blocks were recovered from the beach and reset by hand.",
        "What happened to the sea wall, and how was it repaired?",
    ),
    (
        "Ferry service. Passenger numbers rose by {eight|eleven|fourteen} per cent, mostly because the road bridge "
        "was closed to cyclists over the summer. An early crossing was added on {day}s at the request of hospital "
        "staff, and is now the fullest of the week. Reliability was less pleasing: a worn gearbox kept the older "
        "boat ashore for a month while a part came from abroad. We have since bought spares for both vessels. Fares "
        "stay as they are, although paper season tickets will disappear once the new readers are installed.",
        "Describe the good and the bad news about the ferry.",
    ),
    (
        "Finances. Income reached {1.8|2.1|2.4} million, of which mooring fees brought in roughly half and rents a "
        "further third. Spending exceeded that figure for the first time since the trust was founded. Insurance "
        "premiums almost doubled, and electricity for the ice plant cost far more than anyone had forecast. The "
        "shortfall was met from reserves, which would now cover about {four|five|six} months of ordinary operation. "
        "Our treasurer, {name} {surname}, advises against any borrowing until they have been rebuilt.",
        "Why did the trust spend more than it earned, and what does the treasurer advise?",
    ),
    (
        "Wildlife. Volunteers counted {62|85|117} pairs of terns on the shingle spit, the best result in twenty "
        "years. They credit a low electric fence that keeps foxes away from the nests, along with a seasonal ban on "
        "dogs. Eelgrass is also returning to the inner bay, where floating ropes have replaced the anchor chains "
        "that used to scour the bottom. Not everything is thriving, however. Mussel beds near the outfall shrank "
        "again, and the university has agreed to sample the water there every fortnight to learn why.",
        "Which species are doing well or badly, and for what reasons?",
    ),
    (
        "The fish market. Only {twelve|fifteen|nineteen} boats still land their catch here, and several skippers "
        "are close to retirement. Moving the auction online has nevertheless lifted prices, as restaurants inland "
        "can bid without sending a buyer at dawn. Crab and lobster have overtaken white fish in value. Traders "
        "complain, with some justice, that the cold store is too small and that lorries cannot turn in the yard. "
        "An architect is drawing up two possible layouts, which will be shown at the library in {month}.",
        "How is the fish market changing, and what do the traders complain about?",
    ),
    (
        "Safety. The patrol launch answered {31|44|58} calls, the majority involving paddleboarders carried out by "
        "an offshore wind. Nobody was seriously hurt, but one rescue after dark came uncomfortably close. Hire shops "
        "have promised to brief every customer and to supply a waterproof pouch for a phone. On land, an inspector "
        "criticised the slippery steps by the customs house and the lack of ladders along the east quay. Both "
        "faults were put right within days, and all lifebuoys now carry a number that identifies their position.",
        "Summarise the safety problems and what was done about each.",
    ),
    (
        "Training. Our boatyard took on {three|four|six} apprentices, chosen from more than fifty applicants. They "
        "divide their time between college and the slipway, where they are restoring a pilot cutter built in "
        "{1908|1911|1923}. Last year's group all found jobs, though just one stayed in the district; the others "
        "said that they could not afford to rent a room. We are therefore asking permission to convert the empty "
        "signal station into lodgings. A local family has offered to pay for the roof and windows.",
        "What do the apprentices do, and why do they leave afterwards?",
    ),
    (
        "Dredging. Silt has reduced the depth of the main channel to {1.9|2.2|2.6} metres, so larger yachts must "
        "wait outside for the flood. Clearing it was postponed when tests revealed traces of old hull paint, which "
        "rules out dumping the mud at sea. Carting it to a licensed tip would triple the bill. Engineers suggest a "
        "cheaper course: seal the polluted layer behind the new breakwater, and spread the clean remainder on the "
        "salt marsh. The regulator is expected to give its opinion before the end of {month}.",
        "Why was dredging delayed, and what are the options now?",
    ),
    (
        "Visitors. The regatta drew an estimated {nine|twelve|sixteen} thousand people despite a wet opening day, "
        "and guest houses were booked solid. Residents were less enthusiastic about cars abandoned on verges and "
        "music that continued past midnight. After a lively public meeting, the organisers accepted an earlier "
        "curfew and a shuttle bus from the school playing field. Meanwhile the small museum has had a quiet season. "
        "Its curator hopes that free entry for children and a display of shipwreck finds will revive interest.",
        "How did the regatta affect the town, and what will be different next time?",
    ),
)

REWRITE_SYSTEM = "You are an editor at {firm}. Reply with the whole new text and nothing else."
# The first mostly copies its input, which suits speculation. The others call for new wording.
REWRITE_TASKS = (
    "Correct the grammar and punctuation of this text, and change nothing else.",
    "Rewrite this text in a formal tone, keeping every fact.",
    "Rewrite this text in simple words, for someone who is learning English.",
    "Rewrite this text so that it sounds warm and confident, at about the same length.",
)
DRAFTS = (
    "{name}, sorry its taken me so long to get back about the kitchen. The cupboards turned up on {day} but two of "
    "the doors was the wrong colour, and the supplier reckons replacements will be another {ten|twelve} days. In the "
    "meantime we can get on with the tiling, as long as your happy to be without a sink over the weekend. The "
    "electrician had a look behind the cooker and he don't like the state of the wiring, so that might add a bit to "
    "the price. I'll send a proper figure once I has it. Let me know if somebody can be home to let us in.",
    "{town} library is going to be shut for most of {month} because the heating needs ripping out. Any books you "
    "have got at home can be kept till we reopen and there wont be no fines. If you ordered something it will be "
    "sent to the community centre instead, where a volunteer is in on {day} mornings. Story time for the little ones "
    "carries on as normal only in the church hall. We know lots of people relies on our computers for job "
    "applications, so we are lending out {six|eight} tablets, first come first served. Thanks for putting up with it.",
    "{firm} had a bad afternoon on {day} when the booking site fell over for about {forty|fifty|ninety} minutes. "
    "What happened is a certificate run out and the reminder went to someone who left last spring. Customers seen an "
    "error page at checkout, though nobody got charged twice as far as we can tell. It took us ages to spot since "
    "the monitoring only looks at the home page. Renewal is automatic now, and {name} is going through the other "
    "alerts to see where they ends up. We should probably email everyone who was affected and give them a voucher.",
    "{surname} House was where we stayed for {three|four|five} nights and honestly I got mixed feelings. The view "
    "over the valley is lovely and breakfast were the best I've ate in years, specially the home made jam. But our "
    "room was right above the bar so there was no sleeping before one, and the shower went cold whenever next door "
    "used theirs. When I brought it up the owner was nice enough, she just didn't really do nothing. Its fine for "
    "walkers who want somewhere cheap near the hills. With small kids I would look elsewhere, or ask for the annexe.",
    "{month} is when I'd like to start if you will have me for the workshop job. I been fixing bikes since I was "
    "about twelve, first my own and then half the street's, and for the last {two|three} years I done Saturdays at a "
    "shop in {town}. I can build wheels, bleed brakes and I'm alright with electric ones too. People says I explain "
    "things without making them feel daft. I haven't got the certificate you mention in the advert however I am "
    "willing to study for it in the evenings. My old boss is happy to give a reference if you wants one.",
    "{day}'s meeting went on longer than planned, mainly cause nobody could agree about the playground. Half the "
    "parents wants the climbing frame replaced and the rest think the money should go on shade, seeing how hot last "
    "summer got. {name} pointed out there's a grant we could try for but the form has to be in by {month}. We ended "
    "up deciding to ask the children theirselves. Also the cake sale made more then expected, the lost property box "
    "is overflowing again, and we still need two drivers for the museum trip. Next time we will try and keep it short.",
)

EXTRACT_SYSTEM = (
    "Fill in a support ticket for {firm} from the customer's message. Reply in JSON with these keys: {keys}."
)
# A message takes one sentence from each group.
COMPLAINT = (
    (
        "{name} {surname} here, writing from {town} about order {order}.",
        "Order {order} was placed in the name of {name} {surname}, for delivery to {town}.",
        "Good morning from {town}. My name is {name} {surname} and my receipt shows the number {order}.",
    ),
    (
        "In {month} I bought {two|three|four} {desk lamps|garden chairs|wool blankets} for {64|89|135} euros in all.",
        "I paid {48|72|210} euros for a {coffee grinder|camping stove|sewing machine} during your {month} sale.",
        "Your site promised that the {bookcase|dining table|baby cot}, at {95|160|340} euros, would come in {month}.",
    ),
    (
        "The courier left everything out in the rain on {day}, and the packaging had fallen apart when I got home.",
        "When the parcel finally turned up on {day}, there was a deep dent in one corner and something rattled inside.",
        "What arrived on {day} was a different colour from the photograph, and had clearly been opened before.",
    ),
    (
        "I have rung your helpline twice, and both times was cut off after a quarter of an hour of music.",
        "This was meant as a present for my {niece|neighbour|brother}, so the timing could hardly be worse.",
        "We have shopped with you for years without any trouble, which makes it all the more disappointing.",
    ),
    (
        "Please return my money, and send an email to confirm when that has been done.",
        "A replacement would be fine if it can be here within a week; phone me any afternoon to arrange it.",
        "I would settle for a discount, as sending it back is a nuisance. A text message reaches me fastest.",
    ),
)
